"""MPS, with the real supervisor and the mock's control program."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from gpu_cdi.roots import Root
from gpu_dra.claims.features import mps as step
from gpu_dra.deadline import Deadline
from gpu_dra.errors import PluginError
from gpu_dra.mock.plugin import MpsSupervisor, wait_for
from gpu_dra.mps import health, keeper
from gpu_dra.mps.control import Control, Host
from gpu_dra.mps.folder import DaemonFolder, Settings, Status, Wish
from tests import mig, observe, sharing
from tests.rig import result
from tests.sharing import mps

CONTROL = "nvidia-cuda-mps-control"
LIMITED = [mps(threads=50, memory="10Gi")]
GET_LIMITS = "get_default_active_thread_percentage", "get_default_device_pinned_mem_limit 0"


def is_alive(pid):
    return Path(f"/proc/{pid}/cwd").exists()


def command_lines():
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            yield file.read_text(errors="replace")


def test_a_daemon_runs_with_its_limits_from_prepare_to_unprepare(rig, node, uuids, supervisor):
    # The driver's own spec mounts this at the same place.
    (node.driver_root / "tmp/nvidia-mps").mkdir(parents=True)
    rig.scan()
    rig.unprepare(rig.prepared("gpu-1"))
    before, claim = (node.show(), rig.files()), rig.claim("gpu-0", config=LIMITED)
    [grant] = rig.prepare(claim)

    [daemon] = sharing.daemons(rig.folder)
    env, mounts = rig.container(grant)
    assert (mounts[env["CUDA_MPS_PIPE_DIRECTORY"]], mounts["/dev/shm"]) == (daemon.pipe, daemon.shm)
    assert sharing.ask(node, daemon, *GET_LIMITS) == ["50.0", "10G"]
    assert sharing.environment(daemon)["CUDA_VISIBLE_DEVICES"] == uuids["gpu-0"]
    assert (daemon.path / "lib/libcuda.so.1").read_text() == "mock libcuda.so.580.105.08\n"
    assert mig.gpu(node)["computeMode"] == "exclusiveProcess"

    pid = sharing.pid(daemon)
    rig.unprepare(claim)
    assert (is_alive(pid), daemon.path.exists()) == (False, False)
    assert (node.show(), rig.files()) == before


def test_the_daemon_and_its_clients_share_an_shm_of_the_given_size(rig, node, folder):
    own_shm = os.stat("/dev/shm")
    with sharing.supervisor(folder, node, "--mps-shm-size", "8Mi"):
        claim = rig.prepared("gpu-0", config=[mps(multi_user=True)])
        [daemon] = sharing.daemons(folder)
        process = Path(f"/proc/{sharing.pid(daemon)}")
        assert (process / "cmdline").read_text().endswith("\0-f\0-M\0")
        if os.geteuid() == 0:  # On a mock node, others get plain folders.
            assert (process / "root/dev/shm").samefile(daemon.shm)
            assert os.statvfs(daemon.shm).f_blocks * os.statvfs(daemon.shm).f_frsize == 8 << 20
            assert os.path.samestat(os.stat("/dev/shm"), own_shm)
        rig.unprepare(claim)
        assert str(folder) not in Path("/proc/self/mounts").read_text()


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_each_partition_gets_a_daemon_for_its_own_uuid(new_rig, node, uuids, supervisor, kind):
    if kind == "static":
        node.mig(uuids["gpu-0"], "3g.40gb", "3g.40gb")
    before, rig = node.show(), new_rig(feature_gates=mig.DYNAMIC)
    results = [result(f"gpu-0-mig-3g40gb-9-{start}", request=f"r{start}") for start in (0, 4)]
    claim = rig.prepared(*results, config=[mps(kind="MigDeviceConfig")])
    visible = {sharing.environment(d)["CUDA_VISIBLE_DEVICES"] for d in sharing.daemons(rig.folder)}
    assert visible == {mig.mig_uuid(node, 0), mig.mig_uuid(node, 4)}
    assert mig.gpu(node)["computeMode"] == "default"
    rig.unprepare(claim)
    assert (node.show(), sharing.daemons(rig.folder)) == (before, [])


def test_a_repeat_keeps_the_daemon_and_restores_its_limits(rig, node, supervisor):
    claim = rig.prepared("gpu-0", config=LIMITED)
    [daemon] = sharing.daemons(rig.folder)
    pid = sharing.pid(daemon)
    sharing.ask(node, daemon, "set_default_active_thread_percentage 99")
    rig.prepare(claim)
    assert (sharing.pid(daemon), sharing.ask(node, daemon, *GET_LIMITS)) == (pid, ["50.0", "10G"])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"error": "UNKNOWN"}, "ended with status 1: Failed to start"),
        ({"error": "DIE"}, "was killed by signal 9"),
        ({"delay": 60}, "did not start to listen in time"),
    ],
)
def test_a_daemon_that_does_not_come_up_is_rolled_back_with_the_cause(
    rig, node, supervisor, fault, cause
):
    before = node.show(), rig.files()
    node.fault(CONTROL, **fault)
    with pytest.raises(PluginError, match=f"cannot start MPS on gpu-0: {CONTROL} {cause}"):
        rig.prepare(rig.claim("gpu-0", config=LIMITED), seconds=2.5)
    assert (node.show(), rig.files(), sharing.daemons(rig.folder)) == (*before, [])
    assert not any(str(node.folder) in line and "mps_control" in line for line in command_lines())


def test_a_server_that_ignores_the_quit_ends_with_its_daemon(rig, node, supervisor):
    program = node.driver_root / f"usr/bin/{CONTROL}"
    real = program.rename(program.with_name("real"))
    server = "[ $# = 0 ] || { /bin/sleep 100 & echo $! > server.pid; }"
    program.write_text(f'#!/bin/sh\n{server}\nexec {real} "$@"\n')
    program.chmod(0o755)
    claim = rig.prepared("gpu-0", config=LIMITED)
    [daemon] = sharing.daemons(rig.folder)
    pid = int((daemon.path / "server.pid").read_text())
    rig.unprepare(claim, seconds=10)
    wait_for(lambda: not is_alive(pid), "the server to end", 5)


def test_a_limit_that_the_daemon_drops_fails_the_prepare(rig, node, supervisor):
    program = node.driver_root / f"usr/bin/{CONTROL}"
    real = program.rename(program.with_name("real"))
    deaf = f'[ $# = 0 ] || exec {real} "$@"\n/bin/grep -v set_default_device | {real}'
    program.write_text(f"#!/bin/sh\n{deaf}\n")
    program.chmod(0o755)
    with pytest.raises(PluginError, match=r"did not take the limits: it answered '50\.0"):
        rig.prepared("gpu-0", config=LIMITED)
    assert sharing.daemons(rig.folder) == []


def test_without_a_supervisor_the_error_says_what_to_run(rig, node, monkeypatch):
    monkeypatch.setattr(step, "SUPERVISOR_SECONDS", 0.2)
    before = node.show()
    with pytest.raises(PluginError, match="run gpu-dra mps on this node"):
        rig.prepared("gpu-0", config=LIMITED)
    assert (node.show(), sharing.daemons(rig.folder)) == (before, [])


def test_a_daemon_that_dies_is_restarted_and_shows_in_the_devices_health(
    supervisor, kubelet, server, node, folder
):
    claim = server.allocate("claim", "gpu-0", config=LIMITED)
    assert not kubelet.prepare(claim)[claim.uid].error
    [daemon] = sharing.daemons(folder)
    reports, pipe = kubelet.watch_health(), daemon.pipe.stat()

    def await_report(text):
        next(report for report in reports if text in report.devices[0].message)

    node.fault(CONTROL, error="UNKNOWN")
    os.kill(sharing.pid(daemon), signal.SIGKILL)
    await_report("its MPS daemon is down")
    node.clear_faults()
    await_report("its MPS daemon was restarted")
    assert sharing.ask(node, daemon, *GET_LIMITS) == ["50.0", "10G"]
    assert os.path.samestat(daemon.pipe.stat(), pipe)
    wait_for(lambda: observe.tainted(server).keys() == {"gpu-0"}, "the taint")

    daemon.set_status(Status("its time is over", until=0))
    wait_for(lambda: not observe.tainted(server), "the taint to go")


def test_the_daemon_outlives_a_killed_plugin_and_the_next_one_stops_it(
    supervisor, plugin, kubelet, server, node, folder
):
    before, claim = node.show(), server.allocate("claim", "gpu-0", config=LIMITED)
    assert not kubelet.prepare(claim)[claim.uid].error
    [daemon] = sharing.daemons(folder)
    pid = sharing.pid(daemon)
    plugin.process.kill()
    plugin.process.wait()
    plugin.start()
    with plugin.register() as again:
        assert (is_alive(pid), sharing.ask(node, daemon, *GET_LIMITS)) == (True, ["50.0", "10G"])
        assert not again.unprepare(claim)[claim.uid].error
    assert (is_alive(pid), node.show()) == (False, before)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_next_supervisor_starts_the_daemons_again(rig, node, supervisor, ending):
    claim = rig.prepared("gpu-0", config=LIMITED)
    [daemon] = sharing.daemons(rig.folder)
    old = sharing.pid(daemon)
    supervisor.process.send_signal(ending)
    supervisor.process.wait()
    if ending == signal.SIGTERM:
        wait_for(lambda: rig.taints("gpu-0") == {"unavailable": ""}, "the taint")
        # Without a time of its own, the API server would give the taint a new one at each write.
        assert rig.offered()[0].taints[0].time_added
    supervisor.start()
    wait_for(lambda: "started an MPS daemon" in supervisor.log(), "the new daemon")
    assert (is_alive(old), sharing.ask(node, daemon, *GET_LIMITS)) == (False, ["50.0", "10G"])
    rig.unprepare(claim)


def test_without_a_supervisor_unprepare_succeeds_only_once_the_daemon_is_gone(
    rig, node, supervisor
):
    before, claim = node.show(), rig.prepared("gpu-0", config=LIMITED)
    [daemon] = sharing.daemons(rig.folder)
    supervisor.process.kill()
    supervisor.process.wait()
    with pytest.raises(PluginError, match="no MPS supervisor answers"):
        rig.unprepare(claim, seconds=0.3)
    os.kill(sharing.pid(daemon), signal.SIGKILL)
    rig.unprepare(claim)
    assert (node.show(), sharing.daemons(rig.folder)) == (before, [])


def test_after_a_reboot_the_old_daemon_is_cleared_away_and_not_started(rig, node, supervisor):
    claim = rig.prepared("gpu-0", config=LIMITED)
    supervisor.stop()
    rig.stop()
    node.reboot()
    rig.restart()
    supervisor.start()
    wait_for(lambda: not sharing.daemons(rig.folder), "the old folder to go")
    assert "started" not in supervisor.log()
    rig.prepare(claim)
    assert "gpu-0" in rig.usable()


def test_a_client_that_keeps_the_daemon_busy_keeps_no_other_out(rig, node, supervisor):
    claim = rig.prepared("gpu-0", config=LIMITED)
    [daemon] = sharing.daemons(rig.folder)
    with sharing.front_end_session(node.driver_root, daemon):
        rig.prepare(claim)
        rig.unprepare(claim)
    assert sharing.daemons(rig.folder) == []


@pytest.mark.parametrize("recovers", [True, False])
def test_a_daemon_that_hangs_is_reported_and_in_the_end_replaced(
    folder, node, monkeypatch, recovers
):
    monkeypatch.setattr(keeper, "ANSWER_SECONDS", 1.5)
    monkeypatch.setattr(keeper, "HUNG_SECONDS", 0)
    daemon = DaemonFolder(folder / "mps" / ("0" * 16))
    daemon.set_wish(Wish("boot", ("gpu-0",), ("GPU-0",), Settings()))
    host = Host(Root(node.driver_root, node.driver_root), can_mount=False)
    keeping = keeper.Keeper(Control(host, daemon), "boot")
    keeping.sync(Deadline.after(20), is_wanted=True)
    os.kill(hung := sharing.pid(daemon), signal.SIGSTOP)
    with pytest.raises(PluginError, match="did not finish"):
        keeping.sync(Deadline.after(20), is_wanted=True)
    assert "does not answer" in health.troubles(folder / "mps", "boot")["gpu-0"]

    if recovers:
        os.kill(hung, signal.SIGCONT)
    while keeping.needs_tending():
        with contextlib.suppress(PluginError):
            keeping.tend()
    troubles = health.troubles(folder / "mps", "boot")
    assert (sharing.pid(daemon) == hung, not troubles) == (recovers, recovers)
    keeping.close()


def test_a_supervisor_of_another_boot_fails_the_prepare(rig, node, supervisor):
    rig.stop()
    node.reboot()
    rig.restart()
    before = node.show()
    with pytest.raises(PluginError, match="finds no wish for this boot"):
        rig.prepared("gpu-0", config=LIMITED)
    assert node.show() == before


def test_one_daemons_end_costs_no_other_even_without_its_log(rig, node, supervisor):
    for name in ("gpu-0", "gpu-1"):
        rig.prepared(name, config=LIMITED)
    ending, other = sharing.daemons(rig.folder)
    pid = sharing.pid(other)
    ending.log.unlink()
    sharing.ask(node, ending, "quit")
    wait_for(lambda: supervisor.log().count("started an MPS daemon") == 3, "the restart")
    assert (sharing.pid(other), is_alive(pid)) == (pid, True)


def test_with_damaged_memos_the_daemon_stops_and_the_settings_become_default(rig, node, supervisor):
    before, claim = node.show(), rig.prepared("gpu-0", config=LIMITED)
    memos = list(rig.state.glob("*/changes/*/*.json"))
    for memo in memos:
        memo.write_text("")
    rig.unprepare(claim)
    assert (len(memos), node.show(), sharing.daemons(rig.folder)) == (2, before, [])


def test_a_second_supervisor_refuses_to_start(supervisor, folder, node):
    with MpsSupervisor(folder, "--mock", str(node.folder)) as second:
        assert (second.process.wait(20), "another gpu-dra mps" in second.log()) == (1, True)
