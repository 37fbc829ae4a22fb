"""The cluster's fixed names and addresses, and the files in its state folder."""

from dataclasses import dataclass
from pathlib import Path

NODE_NAME = "gpu-node"
SERVICE_RANGE = "10.96.0.0/24"
# With no kube-proxy, pods reach the `kubernetes` service only because the node owns its address.
NODE_IP = "10.96.0.1"
POD_RANGE = "10.244.0.0/16"
API_SERVER = "https://127.0.0.1:443"
# The API server writes this user's requests to the log named "audit".
AUDITED_USER = "audited"


@dataclass(frozen=True)
class State:
    """A folder that has the same path inside and outside the namespaces."""

    root: Path

    @property
    def config(self) -> Path:
        return self.root / "config"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def control_socket(self) -> Path:
        return self.root / "control.sock"

    @property
    def ca_cert(self) -> Path:
        return self.config / "ca.crt"

    @property
    def cert(self) -> Path:
        return self.config / "node.crt"

    @property
    def key(self) -> Path:
        return self.config / "node.key"

    @property
    def service_account_key(self) -> Path:
        return self.config / "service-account.key"

    @property
    def tokens(self) -> Path:
        return self.config / "tokens.csv"

    def kubeconfig(self, user: str = "admin") -> Path:
        return self.config / f"{user}.kubeconfig"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"


@dataclass(frozen=True)
class Options:
    control_plane_only: bool
    alpha_gates: bool
