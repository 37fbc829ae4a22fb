"""Download the cluster's programs into the user's cache."""

import fcntl
import os
import platform
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from hack.cluster import errors

KUBERNETES = "1.34.3"
CONDA_PACKAGES = (
    f"kubernetes-server={KUBERNETES}",
    f"kubernetes-node={KUBERNETES}",
    f"kubernetes-client={KUBERNETES}",
    "kubernetes-helm=4.2",
    "runc",
)
# Debian drops superseded versions, so these name a suite instead. Only sid has containerd 2.
DEBIAN_PACKAGES = (
    "containerd/sid",
    "etcd-server/trixie",
    "containernetworking-plugins/trixie",
    "busybox-static/trixie",
    "promtool/trixie",
)
DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


@dataclass(frozen=True)
class Tools:
    root: Path

    @property
    def conda_bin(self) -> Path:
        return self.root / "conda/bin"

    @property
    def debian_bin(self) -> Path:
        return self.root / "debian/usr/bin"

    @property
    def cni_bin(self) -> Path:
        return self.root / "debian/usr/lib/cni"

    @property
    def client_bin(self) -> Path:
        """Holds the clients alone, so that it shadows nothing else on the user's PATH."""
        return self.root / "bin"


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "gpu-dra"


def fetch() -> Tools:
    """Return the tools, after downloading them unless the cache is complete."""
    tools = Tools(cache() / "cluster")
    tools.root.mkdir(parents=True, exist_ok=True)
    # A conda prefix cannot be renamed into place, so a stamp written last marks it complete.
    stamp = tools.root / "fetched"
    wanted = "\n".join((*CONDA_PACKAGES, *DEBIAN_PACKAGES, ""))
    with (tools.root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (stamp.exists() and stamp.read_text() == wanted):
            stamp.unlink(missing_ok=True)
            _download(tools)
            stamp.write_text(wanted)
    return tools


def _download(tools: Tools) -> None:
    errors.require(
        {
            "micromamba": "the conda-forge client from the mamba project",
            "apt-get": "Debian package apt",
            "dpkg-deb": "Debian package dpkg",
        }
    )
    if not DEBIAN_KEYRING.exists():
        raise errors.ClusterError(f"{DEBIAN_KEYRING} is missing: install debian-archive-keyring")
    mirror = debian_mirror()

    print(f"cluster: downloading programs into {tools.root}", file=sys.stderr)
    for leftover in tools.root.iterdir():
        if leftover.is_dir():
            shutil.rmtree(leftover)
    scratch = tools.root / "scratch"
    _install_conda_packages(tools.conda_bin.parent, scratch / "mamba")
    _unpack_debian_packages(tools.root / "debian", scratch / "apt", mirror)
    shutil.rmtree(scratch)

    tools.client_bin.mkdir()
    clients = {tools.conda_bin: ("kubectl", "helm"), tools.debian_bin: ("ctr", "promtool")}
    for folder, names in clients.items():
        for name in names:
            (tools.client_bin / name).symlink_to(folder / name)
    # sid may come to need a newer libc than this machine's. Better to learn that here.
    errors.check_output(tools.debian_bin / "containerd", "--version")


def _install_conda_packages(prefix: Path, scratch: Path) -> None:
    errors.check_output(
        *("env", f"CONDA_PKGS_DIRS={scratch / 'pkgs'}"),
        *("micromamba", "create", "--yes", "--root-prefix", scratch, "--prefix", prefix),
        *("--override-channels", "-c", "conda-forge", *CONDA_PACKAGES),
    )


def debian_mirror() -> str:
    if mirror := os.environ.get("GPU_DRA_DEBIAN_MIRROR"):
        return mirror
    system = platform.freedesktop_os_release()
    if system["ID"] == "debian":
        # --no-release-info answers from the source lists, so it needs no earlier update.
        targets = errors.check_output(
            "apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"
        )
        own_suites = (system.get("VERSION_CODENAME"), "oldstable", "stable", "testing", "sid")
        for target in targets.splitlines():
            suite, _, uri = target.partition(" ")
            if suite in own_suites and "debian" in uri:
                return uri
    raise errors.ClusterError(
        "found no Debian mirror in this machine's apt sources: set GPU_DRA_DEBIAN_MIRROR to one"
    )


def _unpack_debian_packages(destination: Path, scratch: Path, mirror: str) -> None:
    (scratch / "lists/partial").mkdir(parents=True)
    (scratch / "status").touch()
    suites = sorted({package.partition("/")[2] for package in DEBIAN_PACKAGES})
    (scratch / "sources.list").write_text(
        "".join(f"deb [signed-by={DEBIAN_KEYRING}] {mirror} {suite} main\n" for suite in suites)
    )
    # The machine's proxy settings still apply. Its update hooks would write outside the cache.
    (scratch / "apt.conf").write_text(f"""\
Dir::Etc::SourceList "{scratch}/sources.list";
Dir::Etc::SourceParts "-";
Dir::State::Lists "{scratch}/lists";
Dir::State::status "{scratch}/status";
Dir::Cache "{scratch}";
Acquire::Languages "none";
Acquire::Retries "3";
#clear APT::Default-Release;
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
""")
    apt_get = ("apt-get", "-c", str(scratch / "apt.conf"))
    errors.check_output(*apt_get, "update", "--error-on=any")
    errors.check_output(*apt_get, "download", *DEBIAN_PACKAGES, cwd=scratch)
    for package in scratch.glob("*.deb"):
        errors.check_output("dpkg-deb", "--extract", package, destination)
