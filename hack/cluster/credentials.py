"""Make the cluster's certificates, tokens and kubeconfigs."""

import base64
import json
import secrets
from pathlib import Path

from hack.cluster import errors, layout

# Separate users let the API server's logs and managed fields tell the components apart.
USERS = ("admin", "controller-manager", "scheduler", "kubelet", layout.AUDITED_USER)

# Python 3.13 and later reject a chain that lacks key usages or key identifiers.
_OPENSSL_CONFIG = f"""\
[req]
distinguished_name = name
[name]
[ca]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[node]
basicConstraints = critical, CA:FALSE
keyUsage = critical, digitalSignature
extendedKeyUsage = serverAuth, clientAuth
authorityKeyIdentifier = keyid
subjectAltName = IP:127.0.0.1, IP:{layout.NODE_IP}, DNS:localhost, DNS:kubernetes.default.svc
"""


def write(state: layout.State) -> None:
    _write_certificates(state)
    tokens = {user: secrets.token_hex(16) for user in USERS}
    # system:masters is exempt from API priority and fairness, so nothing is throttled.
    state.tokens.write_text(
        "".join(f"{token},{user},{user},system:masters\n" for user, token in tokens.items())
    )
    for user, token in tokens.items():
        _write_kubeconfig(state, user, token)


def _write_certificates(state: layout.State) -> None:
    """One certificate serves every component, and is the API server's pass to the kubelet."""
    ca_key = state.config / "ca.key"
    for key in (ca_key, state.key, state.service_account_key):
        errors.check_output(
            "openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", key
        )
    config = state.config / "openssl.cnf"
    config.write_text(_OPENSSL_CONFIG)
    issue: tuple[str | Path, ...] = ("openssl", "req", "-x509", "-days", "365", "-config", config)
    errors.check_output(
        *issue,
        *("-extensions", "ca", "-subj", "/CN=gpu-dra test CA"),
        *("-key", ca_key, "-out", state.ca_cert),
    )
    errors.check_output(
        *issue,
        *("-extensions", "node", "-subj", f"/CN={layout.NODE_NAME}"),
        *("-CA", state.ca_cert, "-CAkey", ca_key, "-key", state.key, "-out", state.cert),
    )


def _write_kubeconfig(state: layout.State, user: str, token: str) -> None:
    cluster = {
        "server": layout.API_SERVER,
        "certificate-authority-data": base64.b64encode(state.ca_cert.read_bytes()).decode(),
    }
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "gpu-dra", "cluster": cluster}],
        "users": [{"name": user, "user": {"token": token}}],
        "contexts": [{"name": "gpu-dra", "context": {"cluster": "gpu-dra", "user": user}}],
        "current-context": "gpu-dra",
    }
    state.kubeconfig(user).write_text(json.dumps(kubeconfig, indent=2))


def admin_token(state: layout.State) -> str:
    return str(json.loads(state.kubeconfig().read_text())["users"][0]["user"]["token"])
