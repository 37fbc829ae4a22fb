import shutil
from concurrent import futures

import pytest

from gpu_dra.claims import sweep
from gpu_dra.claims.claim import ClaimRef
from gpu_dra.errors import PluginError
from gpu_dra.mock.plugin import wait_for


@pytest.fixture(autouse=True)
def _no_grace(monkeypatch):
    monkeypatch.setattr(sweep, "GRACE_SECONDS", 0)


@pytest.fixture
def gone(rig):
    """A prepared claim that has left the API server with no unprepare."""
    claim = rig.prepared("gpu-0")
    del rig.allocations[claim.uid]
    return claim


def is_kept(rig, claim):
    rig.sweep()
    rig.sweep()
    return any(claim.uid in path.name for path in rig.files())


def test_a_claim_that_is_gone_is_released_and_one_that_is_there_is_not(rig, gone):
    there = rig.prepared("gpu-1")
    assert (is_kept(rig, gone), is_kept(rig, there)) == (False, True)
    assert rig.events() == ["ClaimReleased"]
    rig.prepared("gpu-0")


def test_nothing_is_released_within_the_grace_period(rig, gone, monkeypatch):
    monkeypatch.setattr(sweep, "GRACE_SECONDS", 600)
    assert is_kept(rig, gone)


def test_nothing_is_released_while_the_api_server_is_down(rig, gone):
    orphan = ClaimRef("orphan")
    rig.spec_file(orphan).write_text("kind: k8s.gpu.nvidia.com/claim")
    rig.api_is_up = False
    assert is_kept(rig, gone)
    assert is_kept(rig, orphan)
    rig.api_is_up = True
    assert not is_kept(rig, gone)
    assert not is_kept(rig, orphan)


def test_a_claim_that_the_kubelet_lists_is_left_to_it(rig, gone, folder):
    (folder / "dra_manager_state").write_text(f'{{"ClaimUID": "{gone.uid}"}}')
    assert is_kept(rig, gone)
    (folder / "dra_manager_state").write_text("{}")
    rig.restart()
    assert not is_kept(rig, gone)


def test_a_gpu_with_a_process_on_it_is_not_released(rig, gone, node, uuids, monkeypatch):
    node.set(uuids["gpu-0"], processes=1)
    assert is_kept(rig, gone)
    with monkeypatch.context() as patch:
        patch.setattr(rig, "is_gone", lambda *_: pytest.fail("the API server was asked again"))
        assert is_kept(rig, gone)
    node.set(uuids["gpu-0"], processes=0)
    assert not is_kept(rig, gone)


@pytest.mark.parametrize("error", ["UNKNOWN", "NOT_SUPPORTED", "FUNCTION_NOT_FOUND"])
def test_a_gpu_whose_processes_cannot_be_listed_is_not_released(rig, gone, node, error):
    node.fault("nvmlDeviceGetComputeRunningProcesses", error=error)
    assert is_kept(rig, gone)


def test_a_spec_without_a_record_goes_only_if_its_claim_has_gone(rig, gone):
    there = rig.prepared("gpu-1")
    other = rig.cdi_root / "nvidia.com-gpu_all.yaml"
    other.touch()
    shutil.rmtree(rig.state)
    rig.restart()
    assert (is_kept(rig, gone), is_kept(rig, there), other.exists()) == (False, True, True)


def test_a_holder_whose_name_is_lost_goes_only_on_the_kubelets_word(rig, folder):
    claim = rig.prepared("gpu-0")
    rig.record_file(claim).write_text("")
    rig.spec_file(claim).write_text("")
    assert is_kept(rig, claim)
    (folder / "pods").mkdir()
    rig.restart()
    assert not is_kept(rig, claim)


def test_between_audits_the_sweep_asks_the_api_server_nothing(rig, monkeypatch):
    rig.sweep()
    rig.prepared("gpu-0")
    monkeypatch.setattr(rig, "is_gone", lambda *_: pytest.fail("the API server was asked"))
    rig.sweep()


@pytest.mark.parametrize("released_by", ["the kubelet", "the sweep"])
def test_a_prepare_waits_for_a_holder_that_has_gone(rig, released_by):
    rig.sweep()
    old, new = rig.prepared("gpu-0"), rig.claim("gpu-0")
    del rig.allocations[old.uid]
    with pytest.raises(PluginError, match="is held by"):
        rig.prepare(new, seconds=0.5)
    with futures.ThreadPoolExecutor() as threads:
        rig.lifecycle.departures.forget(old.uid)
        waiting = threads.submit(rig.prepare, new)
        wait_for(lambda: rig.lifecycle.departures.among({old.uid}), "the first refusal")
        assert not rig.spec_file(new).exists()
        rig.unprepare(old) if released_by == "the kubelet" else rig.sweep()
        assert waiting.result()
