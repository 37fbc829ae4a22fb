"""What NVIDIA's Go plugin and device plugin leave on a node."""

import contextlib
import json
import socket
import uuid

import yaml

from gpu_dra import DRIVER_NAME
from gpu_dra.claims.claim import ClaimRef
from tests import mig

KIND = "k8s.gpu.nvidia.com/claim"


@contextlib.contextmanager
def listening(path, kind=socket.SOCK_STREAM):
    """Afterwards the file stays, as after a kill."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, kind) as listener:
        with contextlib.chdir(path.parent):  # The path may be too long for a socket.
            listener.bind(path.name)
        listener.listen(1024)
        yield listener


def write_device_checkpoint(kubelet_root, registered=(), pods=None):
    entries = [
        {"PodUID": uid, "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"-1": ids}}
        for uid, ids in (pods or {}).items()
    ]
    data = {"PodDeviceEntries": entries or None, "RegisteredDevices": {"nvidia.com/x": registered}}
    (kubelet_root / "device-plugins").mkdir(exist_ok=True)
    file = kubelet_root / "device-plugins/kubelet_internal_checkpoint"
    file.write_text(json.dumps({"Data": data, "Checksum": 1}))


def write_kubelet_state(kubelet_root, pods_by_claim):
    entries = [
        {"ClaimUID": c.uid, "ClaimName": c.name, "Namespace": c.namespace}
        | {"PodUIDs": {uid: {} for uid in pods}}
        for c, pods in pods_by_claim.items()
    ]
    (kubelet_root / "pods").mkdir(exist_ok=True)
    data = json.dumps({"kind": "DRACheckpoint", "ClaimInfoStateList": entries})
    (kubelet_root / "dra_manager_state").write_text(json.dumps({"Data": data, "Checksum": 1}))


class GoPlugin:
    def __init__(self, node, plugin_folder, cdi_root, node_name):
        self.node, self.cdi_root, self.node_name = node, cdi_root, node_name
        self.file = plugin_folder / "checkpoint.json"
        self.claims = {}

    def prepare(self, *devices, claim=None, config=(), applied=None, by_parent=False, **fields):
        """`by_parent` stores a partition's UUID as the creation of one does."""
        claim = claim or ClaimRef(str(uuid.uuid4()), "team", f"go-{len(self.claims)}")
        base = {"request": "gpu", "driver": DRIVER_NAME, "pool": self.node_name, **fields}
        results = [base | {"device": device} for device in devices]
        results.append(base | {"driver": "nic.example.com", "device": "gpu-2"})
        group = {
            "devices": [self._entry(claim, device, by_parent) for device in devices],
            "configState": applied or {},
        }
        self.claims[claim.uid] = {
            "checkpointState": "PrepareCompleted",
            "status": {"allocation": {"devices": {"results": results, "config": list(config)}}},
            "preparedDevices": [group],
        }
        self._write_spec(claim, devices)
        self.save()
        return claim

    def leave_half_done(self, claim):
        entry = self.claims[claim.uid]
        del entry["preparedDevices"]
        entry |= {"checkpointState": "PrepareStarted", "name": claim.name, "namespace": "team"}
        self.spec_file(claim).unlink()
        self.save()

    def save(self, versions=("v1", "v2"), names_boot=True):
        done = {
            uid: {key: entry[key] for key in ("status", "preparedDevices")}
            for uid, entry in self.claims.items()
            if "preparedDevices" in entry
        }
        boot_id = (self.node.folder / "proc/sys/kernel/random/boot_id").read_text().strip()
        second = {"checksum": 0, "preparedClaims": self.claims}
        both = {"v1": {"preparedClaims": done}, "v2": second | {"nodeBootID": boot_id * names_boot}}
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_text(json.dumps({"checksum": 0, **{v: both[v] for v in versions}}))

    def listed(self):
        stored = json.loads(self.file.read_text())
        return {u for v in ("v1", "v2") for u in stored.get(v, {}).get("preparedClaims", ())}

    def spec_file(self, claim):
        return self.cdi_root / f"k8s.gpu.nvidia.com-claim_{claim.uid}.yaml"

    def mps_folder(self, claim):
        folder = self.file.parent / f"mps/{claim.uid}-0a1b2"
        for name in ("pipe", "shm", "log"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        return folder

    def set_gpu(self, name, **fields):
        """By the names of the mock's state, such as `timeSlice`."""
        file = self.node.folder / "state.json"
        state = json.loads(file.read_text())
        [gpu] = [gpu for gpu in state["hardware"]["gpus"] if f"gpu-{gpu['minor']}" == name]
        gpu |= fields
        file.with_suffix(".new").write_text(json.dumps(state))
        file.with_suffix(".new").rename(file)

    def _entry(self, claim, name, by_parent):
        ids = [f"{KIND}={claim.uid}-{name}"]
        device = {"Requests": ["gpu"], "DeviceName": name, "CDIDeviceIDs": ids}
        if "vfio" in name:
            address = self.node.show()["gpus"][int(name.rpartition("-")[2])]["pciAddress"]
            info = {"uuid": str(uuid.uuid5(uuid.NAMESPACE_DNS, address))}
            return {"gpu": None, "mig": None, "vfio": {"info": info, "device": device}}
        gpu = mig.gpu(self.node, name.partition("-mig-")[0])
        if "-mig-" not in name:
            return {"gpu": {"info": {"uuid": gpu["uuid"]}, "device": device}, "mig": None}
        [instance] = [i for i in gpu["instances"] if name.endswith(f"-{i['start']}")]
        [compute] = instance["computeInstances"]
        concrete = {"giId": instance["id"], "ciId": compute["id"], "parentUUID": gpu["uuid"]}
        concrete["migUUID"] = (gpu if by_parent else compute)["uuid"]
        return {"gpu": None, "mig": {"concrete": concrete, "device": device}}

    def _write_spec(self, claim, names):
        devices = []
        for name in names:
            minor = int(name.replace("vfio-", "").split("-")[1])
            node = {"path": f"/dev/nvidia{minor}", "type": "c", "major": 195, "minor": minor}
            devices.append(
                {"name": f"{claim.uid}-{name}", "containerEdits": {"deviceNodes": [node]}}
            )
        self.cdi_root.mkdir(parents=True, exist_ok=True)
        spec = {"cdiVersion": "0.5.0", "kind": KIND, "devices": devices}
        self.spec_file(claim).write_text(yaml.safe_dump(spec))
