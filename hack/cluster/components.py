"""How each component is configured, and how to tell that it is ready."""

import json
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hack.cluster import api, images, layout, tools

ALPHA_GATES = (
    "DRAConsumableCapacity",
    "DRADeviceTaints",
    "DRAExtendedResource",
    "DRAPartitionableDevices",
    "ResourceHealthStatus",
)
# Without the node lifecycle controller, pods stay put however long the kubelet is stopped.
CONTROLLERS = (
    "clusterrole-aggregation-controller",
    "daemonset-controller",
    "deployment-controller",
    "device-taint-eviction-controller",
    "garbage-collector-controller",
    "job-controller",
    "namespace-controller",
    "pod-garbage-collector-controller",
    "replicaset-controller",
    "resourceclaim-controller",
    "resourcequota-controller",
    "root-ca-certificate-publisher-controller",
    "serviceaccount-controller",
    "serviceaccount-token-controller",
)
_QPS = 1000
_ETCD = "http://127.0.0.1:2379"
_CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
_CRI_STREAM_PORT = 10010

Argv = tuple[str | Path, ...]


@dataclass(frozen=True)
class Component:
    name: str
    argv: Argv
    ready: Callable[[], bool]
    # Seconds between SIGTERM and SIGKILL.
    grace: float = 2


@dataclass(frozen=True)
class Setup:
    state: layout.State
    programs: tools.Tools
    options: layout.Options
    client: api.Api


def etcd(setup: Setup) -> Component:
    argv: Argv = (
        setup.programs.debian_bin / "etcd",
        f"--data-dir={setup.state.root / 'etcd'}",
        f"--listen-client-urls={_ETCD}",
        f"--advertise-client-urls={_ETCD}",
        "--unsafe-no-fsync",
        "--log-level=warn",
        # A lone member still sits out one election timeout at start.
        "--heartbeat-interval=20",
        "--election-timeout=100",
    )
    return Component("etcd", argv, lambda: setup.client.answers(f"{_ETCD}/health"))


def apiserver(setup: Setup) -> Component:
    state = setup.state
    rules = [{"level": "Metadata", "users": [layout.AUDITED_USER]}]
    policy = state.config / "audit.json"
    policy.write_text(
        json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules})
    )
    argv: Argv = (
        setup.programs.conda_bin / "kube-apiserver",
        f"--audit-policy-file={policy}",
        f"--audit-log-path={state.log('audit')}",
        *_common_flags(setup),
        f"--etcd-servers={_ETCD}",
        "--secure-port=443",
        f"--advertise-address={layout.NODE_IP}",
        f"--service-cluster-ip-range={layout.SERVICE_RANGE}",
        "--endpoint-reconciler-type=none",
        "--authorization-mode=Node,RBAC",
        f"--token-auth-file={state.tokens}",
        f"--client-ca-file={state.ca_cert}",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={state.service_account_key}",
        f"--service-account-signing-key-file={state.service_account_key}",
        f"--kubelet-certificate-authority={state.ca_cert}",
        f"--kubelet-client-certificate={state.cert}",
        f"--kubelet-client-key={state.key}",
        "--kubelet-preferred-address-types=InternalIP",
        "--allow-privileged",
        # It taints new nodes as not ready, and only the node lifecycle controller undoes that.
        "--disable-admission-plugins=TaintNodesByCondition",
        # With device taints on, the scheduler waits for ever unless DeviceTaintRules are served.
        f"--runtime-config=resource.k8s.io/v1alpha3={str(setup.options.alpha_gates).lower()}",
    )

    def ready() -> bool:
        return (
            setup.client.answers(f"{layout.API_SERVER}/readyz")
            and setup.client.get("/api/v1/namespaces/default/services/kubernetes") is not None
        )

    # A graceful stop would wait up to a minute for open watches.
    return Component("apiserver", argv, ready, grace=0)


def controller_manager(setup: Setup) -> Component:
    argv: Argv = (
        setup.programs.conda_bin / "kube-controller-manager",
        *_controller_flags(setup, "controller-manager"),
        f"--controllers={','.join(CONTROLLERS)}",
        f"--root-ca-file={setup.state.ca_cert}",
        f"--service-account-private-key-file={setup.state.service_account_key}",
    )
    # No pod can start without these two.
    needed = ("serviceaccounts/default", "configmaps/kube-root-ca.crt")
    return Component(
        "controller-manager",
        argv,
        lambda: all(setup.client.get(f"/api/v1/namespaces/default/{path}") for path in needed),
    )


def scheduler(setup: Setup) -> Component:
    argv: Argv = (
        setup.programs.conda_bin / "kube-scheduler",
        *_controller_flags(setup, "scheduler"),
    )
    return Component(
        "scheduler", argv, lambda: setup.client.answers("https://127.0.0.1:10259/readyz")
    )


def containerd(setup: Setup) -> Component:
    network = {
        "type": "ptp",
        "ipam": {
            "type": "host-local",
            "subnet": layout.POD_RANGE,
            "routes": [{"dst": "0.0.0.0/0"}],
        },
    }
    cni_config = setup.state.config / "cni"
    cni_config.mkdir()
    (cni_config / "pods.conflist").write_text(
        json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [network]})
    )
    config = setup.state.config / "containerd.toml"
    config.write_text(f"""\
version = 3
# The first creates /opt/containerd, and the second runs the host's NRI plugins.
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]

[plugins."io.containerd.grpc.v1.cri"]
stream_server_port = "{_CRI_STREAM_PORT}"

[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "{images.PAUSE}"

[plugins."io.containerd.cri.v1.runtime"]
enable_cdi = true
# Lowering an OOM score needs CAP_SYS_RESOURCE, which CI machines often lack.
restrict_oom_score_adj = true
disable_hugetlb_controller = true
# It would load a profile into the host's kernel.
disable_apparmor = true

[plugins."io.containerd.cri.v1.runtime".cni]
bin_dirs = ["{setup.programs.cni_bin}"]
conf_dir = "{cni_config}"
""")

    def ready() -> bool:
        # The stream server starts only after the CRI plugin has recovered its containers.
        with socket.socket(socket.AF_UNIX) as grpc, socket.socket() as stream:
            return (
                grpc.connect_ex(_CONTAINERD_SOCKET) == 0
                and stream.connect_ex(("127.0.0.1", _CRI_STREAM_PORT)) == 0
            )

    argv: Argv = (setup.programs.debian_bin / "containerd", f"--config={config}")
    return Component("containerd", argv, ready)


def kubelet(setup: Setup) -> Component:
    state = setup.state
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "featureGates": dict.fromkeys(ALPHA_GATES, setup.options.alpha_gates),
        "containerRuntimeEndpoint": f"unix://{_CONTAINERD_SOCKET}",
        "tlsCertFile": str(state.cert),
        "tlsPrivateKeyFile": str(state.key),
        "authentication": {
            "x509": {"clientCAFile": str(state.ca_cert)},
            "webhook": {"enabled": False},
        },
        "authorization": {"mode": "AlwaysAllow"},
        "kubeAPIQPS": _QPS,
        "kubeAPIBurst": _QPS,
        "eventRecordQPS": _QPS,
        "eventBurst": _QPS,
        "nodeStatusUpdateFrequency": "1s",
        # The rest keeps the kubelet from managing, or objecting to, a machine it does not own.
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": False,
        "resolvConf": "",
        "evictionHard": {"memory.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    }
    config = state.config / "kubelet.json"
    config.write_text(json.dumps(settings, indent=2))
    argv: Argv = (
        setup.programs.conda_bin / "kubelet",
        f"--config={config}",
        f"--kubeconfig={state.kubeconfig('kubelet')}",
        f"--node-ip={layout.NODE_IP}",
        "--v=2",
    )
    return Component(
        "kubelet", argv, lambda: setup.client.answers("http://127.0.0.1:10248/healthz")
    )


def _common_flags(setup: Setup) -> tuple[str, ...]:
    enabled = str(setup.options.alpha_gates).lower()
    return (
        f"--feature-gates={','.join(f'{gate}={enabled}' for gate in ALPHA_GATES)}",
        f"--tls-cert-file={setup.state.cert}",
        f"--tls-private-key-file={setup.state.key}",
    )


def _controller_flags(setup: Setup, user: str) -> tuple[str, ...]:
    return (
        *_common_flags(setup),
        f"--kubeconfig={setup.state.kubeconfig(user)}",
        f"--kube-api-qps={_QPS}",
        f"--kube-api-burst={_QPS}",
        # A leader exits when an API outage costs it the lease.
        "--leader-elect=false",
    )
