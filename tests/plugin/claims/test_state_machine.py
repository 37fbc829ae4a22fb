"""Random histories of calls, faults, crashes, reboots and damage, checked against a model."""

import contextlib
import errno
import itertools
import os
import shutil
import tempfile
import threading
from pathlib import Path
from unittest import mock

import msgspec
import pytest
from hypothesis import Phase, seed, settings, stateful
from hypothesis import strategies as st

from gpu_dra import errors
from gpu_dra.claims.claim import Allocation, ClaimRef
from gpu_dra.claims.drift import BROKEN
from gpu_dra.deadline import Deadline
from gpu_dra.devices.scan import session
from gpu_dra.devices.shares import Shares
from gpu_dra.mock import MockNode
from gpu_dra.mock.plugin import wait_for
from gpu_dra.mps.folder import DaemonFolder
from tests import mig, scenarios, sharing
from tests.rig import NODE_NAME, Rig

ROWS = [*scenarios.SCENARIOS.values(), *scenarios.MIXTURES] * 2
CLAIMS = {ClaimRef(f"uid-{n:02}", "team", f"claim-{n}"): row for n, row in enumerate(ROWS)}
claims = st.sampled_from(list(CLAIMS))
devices = st.sampled_from(["gpu-0", "gpu-1"])


class Crash(BaseException):
    pass


# Nothing, or from which file operation on the disk fails or the process is dead, and for how many.
troubles = st.none() | st.tuples(
    st.sampled_from([OSError, Crash]), st.integers(0, 5), st.sampled_from([1, 100])
)
# The NVML calls that fail during a move. Between them, they stop it at each point.
refusals = st.just(()) | st.sets(
    st.sampled_from(
        [
            "nvmlDeviceSetMigMode",
            "nvmlDeviceCreateGpuInstanceWithPlacement",
            "nvmlGpuInstanceCreateComputeInstance",
            "nvmlComputeInstanceDestroy",
            "nvmlGpuInstanceDestroy",
            "nvmlDeviceSetComputeMode",
            "nvidia-smi",
            "nvidia-cuda-mps-control",
            "bind",
            "unbind",
        ]
    ),
    max_size=2,
)


@contextlib.contextmanager
def failing(trouble):
    kind, first, count = trouble or (None, 0, 0)
    numbers, caller = itertools.count(), threading.current_thread()

    def fallible(real):
        def operation(path, *rest, **options):
            if threading.current_thread() is caller and first <= next(numbers) < first + count:
                raise kind(errno.EIO, "Input/output error", path)
            return real(path, *rest, **options)

        return operation

    names = ("replace", "unlink", "link")
    with mock.patch.multiple(os, **{name: fallible(getattr(os, name)) for name in names}):
        yield


def owned(claim):
    names = (result["device"] for result in CLAIMS[claim].results if not result.get("adminAccess"))
    return [name.replace("gpu-vfio-0", "gpu-1 by VFIO") for name in names]


def passes_through(claims):
    return any("gpu-1 by VFIO" in owned(claim) for claim in claims)


def gpus(claim):
    return {device[:5] for device in owned(claim)}


def slices(claim):
    """Worked out from the names alone, apart from the plugin's own arithmetic."""
    cells = set()
    for device in owned(claim):
        profile, start = map(int, device.split("-")[-2:]) if "mig" in device else (0, 0)
        size = {19: 1, 20: 1, 14: 2, 9: 4, 0: 8}[profile]
        cells |= {(device[:5], start + n) for n in range(size)}
    return cells


def gibibytes(claim):
    """Of its share. A scenario has at most one."""
    return int(CLAIMS[claim].results[0].get("consumedCapacity", {}).get("memory", "0Gi")[:-2])


def clash(claim, others):
    """Whether it cannot be held beside them."""
    rivals = [other for other in others if other != claim and slices(other) & slices(claim)]
    return bool(rivals) and not (
        all(gibibytes(c) and owned(c) == owned(claim) for c in (claim, *rivals))
        and all(CLAIMS[c].config == CLAIMS[claim].config for c in rivals)
        and sum(map(gibibytes, (claim, *rivals))) < 80
    )


class Node(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.node = MockNode.create(self.folder / "node", {"h100": 4})
        scenarios.set_up(self.node)
        shares = Shares.parse(scenarios.SHARES)
        self.rig = Rig(
            self.folder, self.node, feature_gates=scenarios.GATES, consumable_shares=shares
        )
        self.running_supervisor = contextlib.ExitStack()
        self.running_supervisor.enter_context(sharing.supervisor(self.folder, self.node))
        self.uuids = self.rig.snapshot.uuids
        self.hardware = scenarios.without_mig_uuids(self.node.show())
        for claim, scenario in CLAIMS.items():
            allocation = msgspec.convert(scenario.allocation(NODE_NAME), Allocation)
            self.rig.allocations[claim.uid] = allocation
        self.running = {}
        """The claims that a pod may be using, with the answer that the kubelet has."""
        self.unsettled = set()
        """Claims of which something may remain, because an undo failed or the plugin died."""
        self.spec_damaged = set()
        self.record_damaged = set()
        self.sick = set()
        self.broken = set()
        """Partitions that a sweep found without a spec. That fault comes and goes with a delay."""

    def teardown(self):
        try:
            self.repair()
            for claim in CLAIMS:
                self.rig.unprepare(claim)
            assert [path.name for path in self.rig.files()] == [
                "k8s.gpu.nvidia.com-driver_files.yaml"
            ]
            assert sharing.daemons(self.folder) == []
            assert scenarios.without_mig_uuids(self.node.show()) == self.hardware
        finally:
            self.rig.stop()
            self.running_supervisor.close()
            shutil.rmtree(self.folder)

    def files_of(self, claim):
        return {path for path in self.rig.files() if claim.uid in path.name}

    def instances(self):
        return {
            f"gpu-{gpu['minor']}-mig-{slug}-{instance['profileId']}-{instance['start']}": instance
            for gpu in self.node.show()["gpus"]
            for instance in gpu["instances"]
            for slug in [instance["profile"].replace(".", "").replace("+", "-")]
        }

    def attempt(self, call, claim, trouble, refused):
        for function in refused:
            self.node.fault(function, error="EIO" if "bind" in function else "UNKNOWN")
        try:
            with failing(trouble):
                return call(claim), None
        except (*errors.EXPECTED, Crash) as error:
            if isinstance(error, Crash):
                self.rig.restart()
            return None, error
        finally:
            self.node.clear_faults()

    @stateful.rule(claim=claims, trouble=troubles, refused=refusals)
    def prepare(self, claim, trouble, refused):
        grants, error = self.attempt(self.rig.prepare, claim, trouble, refused)
        is_barred = gpus(claim) & self.sick or clash(claim, self.running)
        if error is None:
            assert not is_barred, "health is checked on every prepare, and so are the holders"
            assert self.running.setdefault(claim, grants) == grants
            self.unsettled.discard(claim)
            self.spec_damaged.discard(claim)
        else:
            # A claim whose record and spec are both lost holds its GPUs whole.
            neighbours = {c for c in CLAIMS if c != claim and gpus(c) & gpus(claim)}
            is_in_doubt = (
                clash(claim, {*self.running, *self.unsettled}) or neighbours & self.record_damaged
            )
            assert trouble or refused or is_barred or is_in_doubt, f"refused for no reason: {error}"
            if claim not in self.running and (isinstance(error, Crash) or "rollback" in str(error)):
                self.unsettled.add(claim)

    @stateful.rule(claim=claims, trouble=troubles, refused=refusals)
    def unprepare(self, claim, trouble, refused):
        _, error = self.attempt(self.rig.unprepare, claim, trouble, refused)
        assert trouble or refused or error is None or "is lost" in str(error)
        if not error:
            self.record_damaged.discard(claim)
        self.running.pop(claim, None)
        (self.unsettled.add if error else self.unsettled.discard)(claim)

    @stateful.rule(device=devices, xid=st.sampled_from([None, 43, 48, 79, 119]))
    def fault(self, device, xid):
        if device == "gpu-1" and passes_through({*self.running, *self.unsettled}):
            return  # NVML does not have it.
        uuid = self.uuids[device]
        self.node.xid(uuid, xid) if xid else self.node.lose(uuid)
        if xid != 43:
            self.sick.add(device)
            wait_for(lambda: device not in self.rig.usable(), "the fault")

    @stateful.precondition(lambda self: self.sick)
    @stateful.rule()
    def repair(self):
        # As on hardware, a GPU is reset only after the plugin has stopped listening to it.
        self.rig.stop()
        while self.sick:
            self.node.reset(self.uuids[device := self.sick.pop()])
            self.spec_damaged |= {claim for claim in self.running if device in gpus(claim)}
        self.rig.restart()
        assert self.rig.scan().faults == {}

    @stateful.rule()
    def restart(self):
        self.rig.restart()

    @stateful.rule()
    def sweep(self):
        self.rig.sweep()
        self.broken |= {d for claim in self.spec_damaged for d in owned(claim) if "mig" in d}

    @stateful.rule()
    def reboot(self):
        self.rig.stop()
        self.running_supervisor.close()
        self.node.reboot()
        self.running_supervisor.enter_context(sharing.supervisor(self.folder, self.node))
        assert self.instances() == {}
        scenarios.set_up(self.node)
        self.running, self.unsettled, self.sick = {}, set(), set()
        self.rig.restart()

    @stateful.precondition(lambda self: self.running)
    @stateful.rule(
        data=st.data(),
        part=st.sampled_from(["claims", "cdi"]),
        remove=st.booleans(),
        repeat=st.booleans(),
    )
    def damage(self, data, part, remove, repeat):
        claim = data.draw(st.sampled_from(sorted(self.running, key=str)))
        for file in self.files_of(claim):
            if file.parent.name == part:
                file.unlink() if remove else file.write_bytes(file.read_bytes()[:40])
        (self.spec_damaged if part == "cdi" else self.record_damaged).add(claim)
        if repeat:
            self.prepare(claim, None, ())

    @stateful.invariant()
    def nothing_is_left_of_a_claim_that_failed_or_was_unprepared(self):
        for claim in CLAIMS.keys() - self.running.keys() - self.unsettled:
            assert self.files_of(claim) == set()

    @stateful.invariant()
    def a_running_pod_has_its_spec_and_its_gpus_to_itself(self):
        for claim, grants in self.running.items():
            if claim not in self.spec_damaged:
                names = [device["name"] for device in self.rig.spec(claim)["devices"]]
                wanted = [i for grant in grants for i in grant.cdi_ids if "/claim=" in i]
                assert names == [cdi_id.partition("=")[2] for cdi_id in wanted]
                instances = self.instances()
                assert all(instances[d]["computeInstances"] for d in owned(claim) if "mig" in d)
            for gpu in gpus(claim):
                holders = self.rig.ledger.holders(self.uuids[gpu])
                assert claim.uid in holders
                assert not clash(claim, [c for c in CLAIMS if c.uid in holders])

    @stateful.invariant()
    def settings_and_daemons_last_as_long_as_a_claim_needs_them(self):
        def needs(claims):
            found = set()
            for claim in (claim for claim in claims if CLAIMS[claim].config):
                [device], [config] = owned(claim), CLAIMS[claim].config
                how = config["opaque"]["parameters"]["sharing"]
                if how["strategy"] == "TimeSlicing":
                    found.add((device, how["timeSlicingConfig"]["interval"].lower()))
                else:
                    found |= {(device, "daemon"), (device, "exclusiveProcess")}
            return {need for need in found if "mig" not in need[0] or "daemon" in need}

        there = {
            (f"gpu-{gpu['minor']}", setting)
            for gpu in self.node.show()["gpus"]
            for setting in {gpu["computeMode"], gpu["timeSlice"]} - {"default"}
        }
        for daemon in filter(DaemonFolder.is_running, sharing.daemons(self.folder)):
            if wish := daemon.wish():
                there.add((*wish.devices, "daemon"))
        assert needs(self.running.keys() - self.spec_damaged) <= there
        assert there <= needs({*self.running, *self.unsettled})

    @stateful.invariant()
    def the_hardware_is_changed_only_for_claims_and_the_administrators_part_stays(self):
        needed = {device for claim in (*self.running, *self.unsettled) for device in owned(claim)}
        needed.add(static := "gpu-3-mig-3g40gb-9-0")
        assert {static} <= self.instances().keys() <= needed
        for gpu in self.node.show()["gpus"]:
            if "enabled" in (gpu["migMode"], gpu["pendingMigMode"]):
                assert any(device.startswith(f"gpu-{gpu['minor']}-mig") for device in needed)

    @stateful.invariant()
    def a_gpu_is_with_vfio_for_as_long_as_a_claim_needs_that(self):
        gpu = mig.gpu(self.node, "gpu-1")
        if passes_through(self.running):
            assert gpu["driver"] == "vfio-pci"
        elif not passes_through(self.unsettled):
            assert (gpu["driver"], gpu["persistenceMode"]) == ("nvidia", True)

    @stateful.invariant()
    def only_sick_gpus_and_partitions_that_lost_their_spec_have_faults(self):
        faults = self.rig.snapshot.faults
        blamed = {name: fault for name, fault in faults.items() if name[:5] not in self.sick}
        for name, fault in blamed.items():
            assert "vfio" in name or (name in self.broken and BROKEN in fault.message), (
                name,
                fault,
            )

    @stateful.invariant()
    def a_repeat_on_a_sick_gpu_is_refused(self):
        for claim in self.running:
            if gpus(claim) & self.sick:
                with pytest.raises(errors.PluginError, match="is unhealthy"):
                    self.rig.prepare(claim)

    @stateful.invariant()
    def no_lock_outlasts_a_call_and_none_is_node_wide(self):
        names = [*(f"claim {c.uid}" for c in CLAIMS), self.uuids["gpu-0"], self.uuids["gpu-1"]]
        with self.rig.second_instance().locks.hold(names, Deadline.after(5)):
            bystander = self.rig.claim("gpu-2")
            self.rig.prepare(bystander, seconds=5)
            self.rig.unprepare(bystander, seconds=5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("number", range(3))
def test_the_six_rules_hold_after_every_move(monkeypatch, number):
    """In three parts, so that workers can share it."""
    monkeypatch.setattr(session, "_EVENT_SECONDS", 0.01)
    stateful.run_state_machine_as_test(
        seed(number)(lambda: Node()),
        settings=settings(phases=[Phase.generate], max_examples=10, stateful_step_count=30),
    )
