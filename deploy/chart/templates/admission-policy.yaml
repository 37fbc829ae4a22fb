# RBAC cannot tell nodes apart. This confines every write of an instance to its own node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "gpu-dra.fullname" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [events], operations: [CREATE]}
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments], operations: [DELETE]}
  matchConditions:
    - name: is-the-plugin
      expression: {{ printf "system:serviceaccount:%s:%s" (include "gpu-dra.namespace" .) (include "gpu-dra.account" .) | quote | printf "request.userInfo.username == %s" | quote }}
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: resource
      expression: request.resource.resource
    - name: versions
      expression: "[dyn(object), dyn(oldObject)].filter(o, o != null)"
  validations:
    - expression: variables.node != ''
      reason: Forbidden
      message: this token is bound to no node; run the plugin in its pod
    - expression: >-
        variables.resource != 'resourceslices' || variables.versions.all(s,
          s.spec.driver == 'gpu.nvidia.com' &&
          s.spec.?nodeName.orValue('') == variables.node &&
          s.spec.pool.name == variables.node)
      reason: Forbidden
      messageExpression: "'it may write only the gpu.nvidia.com slices of node ' + variables.node"
    # Names are fixed, so taking another node's would keep that one from publishing.
    - expression: >-
        variables.resource != 'resourceslices' || request.operation != 'CREATE' || request.dryRun ||
        size(variables.node) > 232 ||
        dyn(object).metadata.name.substring(5) == '-gpu.nvidia.com-' + variables.node
      reason: Forbidden
      messageExpression: "'it may write only slices that are named for node ' + variables.node"
    - expression: >-
        variables.resource != 'events' || variables.versions.all(e,
          e.involvedObject.kind == 'Node' && e.involvedObject.name == variables.node)
      reason: Forbidden
      messageExpression: "'it may write only events about node ' + variables.node"
    - expression: >-
        variables.resource != 'deployments' || variables.versions.all(d,
          d.metadata.name.startsWith('mps-control-daemon-') &&
          d.spec.template.spec.?nodeName.orValue('') == variables.node)
      reason: Forbidden
      messageExpression: "'it may delete only the MPS daemons of node ' + variables.node"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "gpu-dra.fullname" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
spec:
  policyName: {{ include "gpu-dra.fullname" . | quote }}
  validationActions: [Deny]
