"""A real plugin process is killed before and after each side effect of a call."""

import itertools
import json
import os
import re
import select
import signal
import subprocess
import sys
import typing
from pathlib import Path

import grpc
import pytest

from gpu_dra.claims.record import RecordedStep
from gpu_dra.mock.kubelet import Kubelet, handshake
from gpu_dra.mock.plugin import wait_for
from tests import mig, scenarios, sharing
from tests.go_plugin import GoPlugin
from tests.rig import NODE_NAME
from tests.scenarios import SCENARIOS

KILLER = Path(__file__).parents[2] / "killer.py"
UNSTEADY = re.compile(r"roster.json$|\.pid$|\.log$")


class Victim:
    def __init__(self, new_plugin, node, folder, gates):
        self._node = node
        self._plan = folder / "kill-plan"
        self._plan.touch()
        gates = ",".join(f"{gate}=true" for gate in gates)
        scenarios.set_up(node)
        self.plugin = new_plugin("--feature-gates", gates, "--consumable-shares", scenarios.SHARES)
        self._log = folder / "victim.log"
        self._killer = subprocess.Popen(
            [sys.executable, "-P", KILLER, self._plan, self._log, *self.plugin.command[3:]],
            env={"PATH": os.environ["PATH"]},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self._rounds = itertools.count()
        self._start()

    def call(self, method, claim):
        result = getattr(self.kubelet, method)(claim)[claim.uid]
        assert not result.error
        return result

    def dies_in(self, method, claim, moment):
        """If it does, the next plugin is running when this returns."""
        self._plan.write_text(f"{moment} {next(self._rounds)}")
        try:
            self.call(method, claim)
            return False
        except grpc.RpcError:
            self._await_death()
            self._plan.write_text("")
            self._start()
            return True
        finally:
            self._plan.write_text("")

    def state(self):
        folders = (self.plugin.cdi_root, self.plugin.state_folder)
        paths = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
        paths = [path for path in paths if path.name != "roster.json.tmp"]  # A scan is saving.
        files = {path: b"" if UNSTEADY.search(str(path)) else path.read_bytes() for path in paths}
        return scenarios.without_mig_uuids((self._node.show(), sorted(files.items())))

    def restart(self):
        self._kill()
        self._start()

    def close(self):
        with self._killer:
            self._kill()

    def _kill(self):
        os.kill(self._pid, signal.SIGKILL)
        self._await_death()

    def _await_death(self):
        self.kubelet.channel.close()
        assert select.select([self._killer.stdout], [], [], 10)[0], self._log.read_text()
        assert int(self._killer.stdout.readline()) == -signal.SIGKILL

    def _start(self):
        self._killer.stdin.write(b"\n")
        self._pid = int(self._killer.stdout.readline())
        wait_for(lambda: "serving" in self._log.read_text(), "the start")
        self.kubelet = Kubelet(handshake(self.plugin.sockets.registration).endpoint)


@pytest.fixture
def scenario():
    return "all, with metadata"


@pytest.fixture
def victim(new_plugin, node, folder, supervisor, scenario):
    """Metadata would add the same side effects to every scenario."""
    gates = scenarios.GATES - (set() if "metadata" in scenario else {"DeviceMetadata"})
    victim = Victim(new_plugin, node, folder, gates)
    yield victim
    victim.close()


def allocate(server, name):
    scenario = SCENARIOS[name]
    return server.allocate(
        name.lower().replace(" ", "-"), *scenario.results, config=scenario.config
    )


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("killed_in", ["prepare", "unprepare"])
@pytest.mark.parametrize("then", ["prepare", "unprepare"])
def test_after_a_kill_at_any_point_the_next_call_ends_in_the_right_state(
    victim, server, scenario, killed_in, then
):
    claim = allocate(server, scenario)
    expected = {m: (victim.call(m, claim), victim.state()) for m in ("prepare", "unprepare")}
    assert claim.uid not in expected["unprepare"][1]

    for number in itertools.count(1):
        for when in ("before", "after"):
            victim.call("prepare" if killed_in == "unprepare" else "unprepare", claim)
            # A scan's side effects count too, so one call can have fewer than the last.
            if not victim.dies_in(killed_in, claim, f"{when} {number}") and when == "before":
                assert number > 3
                return
            assert (victim.call(then, claim), victim.state()) == expected[then], (when, number)


def test_the_scenarios_use_every_kind_of_step(victim, server):
    plugin, kubelet = victim.plugin, victim.kubelet
    used = set()
    for claim in (allocate(server, name) for name in SCENARIOS):
        kubelet.prepare(claim)
        [record] = plugin.state_folder.rglob(f"{claim.uid}.json")
        used |= {step["kind"] for step in json.loads(record.read_text())["steps"]}
        kubelet.unprepare(claim)
    kinds = typing.get_args(RecordedStep)
    inherited = {"go-checkpoint", "go-mps"}
    assert used | inherited == {kind.__struct_config__.tag for kind in kinds}


def test_after_a_kill_at_any_point_an_inherited_claim_is_released_whole(victim, node, folder):
    plugin = victim.plugin
    go = GoPlugin(node, plugin.state_folder, plugin.cdi_root, NODE_NAME)
    for moment in (f"{when} {n}" for n in itertools.count(1) for when in ("before", "after")):
        go.claims.clear()
        claim = go.prepare("gpu-0", config=[sharing.mps()])
        go.mps_folder(claim)
        go.set_gpu("gpu-0", computeMode="exclusiveProcess")
        victim.restart()
        has_died = victim.dies_in("unprepare", claim, moment)
        victim.call("unprepare", claim)
        left = [path for path in folder.rglob("*") if claim.uid in path.name]
        assert (left, go.listed(), mig.gpu(node)["computeMode"]) == ([], set(), "default"), moment
        if not has_died:
            assert int(moment.split()[1]) > 10
            return
