"""Each broken set-up starts from one in which the doctor finds nothing."""

import contextlib
import os
import re
import shutil

import pytest
from click.testing import CliRunner

from gpu_dra.cli.main import main
from gpu_dra.mock.api_store import Refusal
from gpu_dra.mock.plugin import wait_for
from tests import go_plugin
from tests.rig import NODE_NAME

CRI = 'plugins."io.containerd.grpc.v1.cri"'
CLASSES = "/apis/resource.k8s.io/v1/deviceclasses"
CONFIG = "etc/containerd/config.toml"


class Machine:
    def __init__(self, folder, node, server, plugin, stack):
        self.folder, self.node, self.server, self.plugin = folder, node, server, plugin
        self.stack, self.host, self.flags = stack, folder / "host", []
        self.cdi = f'cdi_spec_dirs = ["{plugin.cdi_root}"]'
        (folder / "pods").mkdir()
        self.write(CONFIG, f"version = 2\n[{CRI}]\n{self.cdi}\n")
        self.report()
        self.supervisor = self.listen("plugins/gpu.nvidia.com/mps/supervisor.sock")
        server.store.create(CLASSES, {"metadata": {"name": "gpu.nvidia.com"}})

    def write(self, path, text):
        (self.host / path).parent.mkdir(parents=True, exist_ok=True)
        (self.host / path).write_text(text)

    def append(self, text):
        self.write(CONFIG, (self.host / CONFIG).read_text() + text)

    def run_process(self, *words):
        self.write("proc/7/cmdline", "\0".join(words))

    def report(self, runtime="containerd://2.1.4", kubelet="v1.34.3", **status):
        info = {"containerRuntimeVersion": runtime, "kubeletVersion": kubelet}
        self.server.store.get(f"/api/v1/nodes/{NODE_NAME}")["status"] = {"nodeInfo": info, **status}

    def remove(self, pattern):
        for path in list(self.node.folder.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def edit(self, path, old, new):
        (self.node.folder / path).write_text(
            (self.node.folder / path).read_text().replace(old, new)
        )

    def listen(self, path):
        return self.stack.enter_context(go_plugin.listening(self.folder / path))

    def refuse(self, code, ending):
        def before_request(method, path):
            if path.partition("?")[0].endswith(ending):
                raise Refusal(code, "refused")

        self.server.before_request = before_request

    def doctor(self):
        flags = [*self.plugin.command[4:], "--host-root", str(self.host), *map(str, self.flags)]
        outcome = CliRunner().invoke(main, ["doctor", *flags], catch_exceptions=False)
        print(outcome.output)
        return outcome


@pytest.fixture
def machine(folder, node, server, plugin, kubelet):
    wait_for(server.slices, "the slice")
    with contextlib.ExitStack() as stack:
        yield Machine(folder, node, server, plugin, stack)


def restart_unregistered(m):
    m.plugin.stop()
    m.plugin.start()
    m.plugin.wait_serving()


def restart_without_nvml(m):
    m.node.fault("nvmlInitWithFlags", error="DRIVER_NOT_LOADED")
    restart_unregistered(m)
    wait_for(lambda: "NVML does not work" in m.plugin.log(), "the scan")


def break_a_gpu(m):
    m.node.lose(m.node.show()["gpus"][0]["uuid"])
    wait_for(lambda: "is unhealthy" in m.plugin.log(), "the fault")


def leave_a_device_plugins_pod(m):
    go_plugin.write_device_checkpoint(m.folder, pods={"old": [m.node.show()["gpus"][0]["uuid"]]})
    (m.folder / "pods/old").mkdir()


def lose_the_slice(m):
    m.plugin.stop()
    [name] = [found["metadata"]["name"] for found in m.server.slices()]
    m.server.store.delete(f"/apis/resource.k8s.io/v1/resourceslices/{name}")


SYSTEMD = f"[{CRI}.containerd.runtimes.runc.options]\nSystemdCgroup = true\n"
PASSTHROUGH = "--feature-gates=PassthroughSupport=true"
HOOK = ["--nvidia-cdi-hook-path", "/usr/bin/nvidia-cdi-hook"]
BROKEN = {
    "FAIL  driver: libnvidia-ml.so.1 is not under": lambda m: m.remove("driver/usr/lib"),
    "FAIL  driver: libcuda.so.580.105.08 is missing": lambda m: m.remove("driver/**/libcuda*"),
    "warn  driver: nvidia-smi is missing": lambda m: m.remove("driver/usr/bin/nvidia-smi"),
    "FAIL  driver: the nvidia kernel module is not": lambda m: m.remove("sys/module/nvidia"),
    "FAIL  driver: .* the kernel module is 570.105.08": lambda m: m.edit(
        "sys/module/nvidia/version", "580", "570"
    ),
    "FAIL  driver: the host has no /wrong/usr/lib": lambda m: m.flags.extend(
        ["--mock=", "--nvidia-driver-root=/wrong", "--container-driver-root", m.node.driver_root]
    ),
    "FAIL  device nodes: the nvidia-uvm": lambda m: m.edit("proc/devices", "509 nvidia-uvm\n", ""),
    "FAIL  device nodes: /dev lacks /dev/nvidia2": lambda m: m.remove("dev/nvidia2"),
    "FAIL  device nodes: the driver has no GPU": lambda m: m.remove("proc/driver/nvidia/gpus/*"),
    "warn  device nodes: /dev/char has no link to /dev/nvidia1,": lambda m: m.remove("dev/*/195:1"),
    "FAIL  device nodes: /dev/char has no": lambda m: (m.remove("dev/char"), m.append(SYSTEMD)),
    "FAIL  hook: the host has no /usr/bin/nvidia-cdi-hook": lambda m: m.flags.extend(HOOK),
    "FAIL  hook: .* cannot be run": lambda m: (m.flags.extend(HOOK), m.write(HOOK[1][1:], "")),
    "warn  hook: containers get no": lambda m: m.flags.append("--nvidia-cdi-hook-source=/absent"),
    "FAIL  runtime: containerd 2.1.4 has CDI off": lambda m: m.append("enable_cdi = false"),
    "FAIL  runtime: containerd 1.7.27 has CDI off": lambda m: m.report("containerd://1.7.27-k3s1"),
    "FAIL  runtime: containerd 1.6.20 cannot read": lambda m: m.report("containerd://1.6.20~ds1"),
    "FAIL  runtime: .* reads specs from /etc/cdi, /var/run/cdi, not": lambda m: m.write(CONFIG, ""),
    "FAIL  runtime: .* reads specs from /imported, not": lambda m: (
        m.write(CONFIG, 'imports = ["conf.d/*.toml", "config.toml"]'),
        m.write("etc/containerd/conf.d/a.toml", f'[{CRI}]\ncdi_spec_dirs = ["/imported"]'),
    ),
    "FAIL  runtime: .* reads specs from /flagged, not": lambda m: (
        m.run_process("/usr/bin/containerd", "--config", "/opt/own.toml"),
        m.write(
            "opt/own.toml", '[plugins."io.containerd.cri.v1.runtime"]\ncdi_spec_dirs=["/flagged"]'
        ),
    ),
    "FAIL  runtime: cri-o 1.34.1 reads specs from /crio, not": lambda m: (
        m.report("cri-o://1.34.1"),
        m.write("etc/crio/crio.conf.d/10.conf", '[crio.runtime]\ncdi_spec_dirs = ["/crio"]'),
    ),
    "FAIL  runtime: .* is not TOML": lambda m: m.append("[["),
    "FAIL  runtime: the host has no /absent": lambda m: m.flags.append("--runtime-config=/absent"),
    "FAIL  runtime: cannot write specs": lambda m: m.flags.append("--cdi-root=/dev/null/cdi"),
    "warn  runtime: cannot check docker": lambda m: m.report("docker://28.0.1"),
    "FAIL  kubelet: /absent is no folder": lambda m: m.flags.append(
        "--kubelet-registrar-directory-path=/absent"
    ),
    "FAIL  kubelet: the kubelet's folder is /data/k,": lambda m: m.run_process(
        "/usr/bin/kubelet", "--root-dir=/data/k"
    ),
    "FAIL  kubelet: .* longer than 107 bytes": lambda m: m.flags.append(f"--pod-uid={'x' * 90}"),
    "warn  kubelet: cannot see the kubelet's own files": lambda m: (m.folder / "pods").rmdir(),
    "FAIL  registration: no gpu-dra serves": lambda m: m.plugin.stop(),
    "FAIL  registration: .* has not registered it": restart_unregistered,
    "FAIL  rivals: NVIDIA's Go plugin is live": lambda m: (
        m.plugin.stop(),
        m.listen("plugins/gpu.nvidia.com/dra.sock"),
    ),
    "FAIL  rivals: NVIDIA's device plugin is": lambda m: m.listen("device-plugins/nvidia-gpu.sock"),
    "warn  rivals: gpu-1 is not offered": leave_a_device_plugins_pod,
    "FAIL  rivals: .* still has the pod with UID go": lambda m: [
        (m.folder / "pods/go/containers" / name).mkdir(parents=True)
        for name in ("init-container", "gpus")
        if (m.plugin.state_folder / "go-plugin-pods").write_text("go")
    ],
    "warn  registration: no MPS supervisor": lambda m: m.supervisor.close(),
    "FAIL  API: there is no DeviceClass": lambda m: m.server.store.delete(
        f"{CLASSES}/gpu.nvidia.com"
    ),
    "warn  API: a device plugin has left": lambda m: m.report(allocatable={"nvidia.com/gpu": "0"}),
    "FAIL  API: .* may not delete deployments$": lambda m: (
        (m.plugin.state_folder / "mps/uid-0a1b2/pipe").mkdir(parents=True),
        m.server.denied.add("delete deployments"),
    ),
    "FAIL  passthrough: .* no IOMMU group": lambda m: (
        m.remove("sys/kernel/iommu_groups"),
        m.flags.append(PASSTHROUGH),
    ),
    "warn  passthrough: 0000:18:00.0 is not offered, as its IOMMU group also has": lambda m: (
        m.node.add_to_group(m.node.show()["gpus"][0]["uuid"], "nic"),
        m.flags.append(PASSTHROUGH),
    ),
    "warn  API: the gate DRAPartitionableDevices is off, so two claims": lambda m: (
        m.server.store.dropped.update({"sharedCounters", "consumesCounters"}),
        m.flags.append(PASSTHROUGH),
    ),
    "FAIL  health: NVML does not work": restart_without_nvml,
    "warn  health: gpu-1: it is lost": break_a_gpu,
    "FAIL  API: cannot use the kubeconfig": lambda m: m.flags.append("--kubeconfig=/absent"),
    "FAIL  API: the API server answered 401": lambda m: m.refuse(401, ""),
    "FAIL  API: Kubernetes v1.33.3 is too": lambda m: setattr(m.server.store, "minor_version", 33),
    "FAIL  API: kubelet v1.34.1 is too old": lambda m: m.report(kubelet="v1.34.1"),
    "FAIL  API: .* does not serve resource.k8s.io/v1": lambda m: m.refuse(404, "/resourceslices"),
    "FAIL  API: there is no node other": lambda m: m.flags.append("--node-name=other"),
    "FAIL  API: .* may not watch resourceslices$": lambda m: m.server.denied.add(
        "watch resourceslices"
    ),
    "FAIL  API: this node has no ResourceSlice": lose_the_slice,
    "warn  API: the gate DRADeviceTaints is off": lambda m: m.server.store.dropped.add("taints"),
    "FAIL  API: the gate DRAPartitionableDevices is off": lambda m: (
        m.server.store.dropped.update({"sharedCounters", "consumesCounters"}),
        m.flags.append("--feature-gates=DynamicMIG=true"),
    ),
    "FAIL  API: the gate DRAConsumableCapacity is off": lambda m: (
        m.server.store.dropped.add("allowMultipleAllocations"),
        m.flags.append("--consumable-shares=4"),
    ),
}


@pytest.mark.parametrize("finding", BROKEN)
def test_a_broken_set_up_is_named_with_its_fix(machine, finding):
    BROKEN[finding](machine)
    outcome = machine.doctor()
    assert re.search(rf"(?m)^{finding}.*\n +fix: \w", outcome.output)
    assert outcome.exit_code == finding.startswith("FAIL")


@pytest.mark.parametrize("spelling", ["{}", "\ufeff{}", "\r\n{}\r\n"])
def test_a_sound_node_has_no_finding_and_is_not_changed(machine, folder, server, spelling):
    machine.write(CONFIG, spelling.format((machine.host / CONFIG).read_text()))

    def state():
        paths = (path for path in folder.rglob("*") if path.suffix != ".log")
        return {path: os.lstat(path).st_mtime_ns for path in paths}, server.store.select("")[1]

    wait_for(lambda: "found the driver's files" in machine.plugin.log(), "the first scan")
    before = state()
    outcome = machine.doctor()
    assert (outcome.exit_code, outcome.output.splitlines()[-1]) == (0, "Failures: 0. Warnings: 0.")
    assert state() == before


def test_on_an_empty_machine_every_check_still_runs(folder):
    places = [f"--{name}={folder}" for name in ("host-root", "nvidia-driver-root")]
    places += [f"--kubelet-plugins-directory-path={folder}/p", f"--kubeconfig={folder}/k"]
    outcome = CliRunner().invoke(main, ["doctor", *places], catch_exceptions=False)
    assert len(set(re.findall(r"(?m)^\w+ +([\w ]+):", outcome.output))) == 9
    assert (outcome.exit_code, list(folder.iterdir())) == (1, [])
