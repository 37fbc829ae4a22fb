"""What the plugin assumes of NVML. These only read, and run on the mock and on a real library.

The real one is looked for under NVIDIA_DRIVER_ROOT, by default `/`.
"""

import ctypes
import itertools
import os
import re
from pathlib import Path

import pynvml
import pytest

from gpu_cdi import libraries
from gpu_cdi.errors import CdiError
from gpu_cdi.roots import Root
from gpu_dra import nvml
from gpu_dra.devices import allocatable, counters
from gpu_dra.devices.health import WELL
from gpu_dra.devices.journal import Journal
from gpu_dra.devices.scan import reading
from gpu_dra.mock import MockNode
from gpu_dra.mock.models import MODELS


def real_libraries():
    path = Path(os.environ.get("NVIDIA_DRIVER_ROOT", "/"))
    root = Root(path, path)
    try:
        return [str(root.here(libraries.find_nvml(root)))]
    except CdiError:
        if "NVIDIA_DRIVER_ROOT" in os.environ:
            raise
        return []


@pytest.fixture(params=["mock", *real_libraries()])
def library(request, tmp_path):
    if request.param == "mock":
        nvml.use_library(MockNode.create(tmp_path, dict.fromkeys(MODELS, 1)).library())
    else:
        nvml.use_library(ctypes.CDLL(request.param))


@pytest.fixture
def scope(tmp_path):
    return reading.Scope(str(tmp_path), Journal(str(tmp_path)), dynamic_mig=True)


@pytest.fixture
def handles(library):
    nvml.init()
    assert nvml.gpu_count() > 0
    yield [nvml.Handle(index) for index in range(nvml.gpu_count())]
    nvml.shutdown()


def test_calls_fail_outside_a_session_and_sessions_are_counted(library):
    nvml.init()
    nvml.init()
    nvml.shutdown()
    assert nvml.gpu_count() > 0
    nvml.shutdown()
    with pytest.raises(nvml.NvmlError, match="UNINITIALIZED"):
        nvml.gpu_count()


def test_versions_have_their_forms(handles):
    versions = nvml.versions()
    assert re.fullmatch(r"\d{3}\.\d+(\.\d+)?", versions.driver)
    assert 11 <= versions.cuda[0] < 30


def test_an_index_past_the_count_is_an_invalid_argument(handles):
    with pytest.raises(nvml.NvmlError, match="INVALID_ARGUMENT"):
        nvml.Handle(len(handles))


def test_uuids_minors_and_addresses_have_their_forms_and_are_unique(handles):
    for read, form in [
        (nvml.Handle.uuid, r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"),
        (nvml.Handle.pci_bus_id, r"[0-9A-F]{8}:[0-9A-F]{2}:[0-9A-F]{2}\.\d"),
        (nvml.Handle.minor, r"\d{1,3}"),
    ]:
        values = {str(read(handle)) for handle in handles}
        assert len(values) == len(handles)
        assert all(re.fullmatch(form, value) for value in values)


def test_a_uuid_leads_back_to_its_gpu_and_an_unknown_one_is_not_found(handles):
    for handle in handles:
        found = pynvml.nvmlDeviceGetHandleByUUID(handle.uuid())
        assert pynvml.nvmlDeviceGetMinorNumber(found) == handle.minor()
    with pytest.raises(pynvml.NVMLError_NotFound):
        pynvml.nvmlDeviceGetHandleByUUID("GPU-00000000-0000-0000-0000-000000000000")


def test_every_gpu_can_be_read_and_probed(handles, scope):
    for index in range(len(handles)):
        gpu = reading.read(index, scope).gpu
        vitals = reading.probe(gpu, scope.journal, handles[index], whole=False)
        assert WELL.after_vitals(vitals).fault is None
        assert "Unknown" not in (gpu.architecture, gpu.brand)
        assert gpu.compute_capability >= (5, 0)
        assert gpu.memory_bytes is None or gpu.memory_bytes >= 1 << 30


def test_nvlink_is_mutual_and_a_clique_has_a_real_cluster(handles):
    for one, other in itertools.combinations(handles, 2):
        assert one.has_nvlink_to(other) == other.has_nvlink_to(one)
    for clique in filter(None, (handle.clique() for handle in handles)):
        assert re.fullmatch(r"(?![0-]{36})[0-9a-f-]{36}\.\d+", clique)


def test_mig_profiles_can_be_read_in_either_mode_and_the_largest_has_all_there_is(handles):
    for handle in handles:
        profiles = handle.mig.profiles() if handle.mig.modes() else ()
        if handle.mig.modes() and not profiles:
            pytest.skip("this library lists no MIG profiles")
        if profiles:
            largest = max(profiles, key=lambda profile: profile.compute_slices)
            assert counters.capacity([largest]) == counters.capacity(profiles)
            assert counters.obstacle(profiles) is None
            names = {allocatable.profile_name(p, handle.memory_bytes()) for p in profiles}
            assert len(names) == len({profile.id for profile in profiles}) == len(profiles)


def test_an_unknown_field_fails_alone_and_not_the_call(handles):
    [field] = pynvml.nvmlDeviceGetFieldValues(pynvml.nvmlDeviceGetHandleByIndex(0), [9999])
    assert field.nvmlReturn != pynvml.NVML_SUCCESS


def test_the_energy_count_does_not_fall_without_a_reset(handles):
    first, second = (handles[0].energy_since_reset() for _ in range(2))
    assert first is second is None or first <= second


def test_a_quiet_gpu_has_no_event(handles):
    events = nvml.EventSet()
    events.watch(0, "first")
    assert events.wait(0.05) is None
    events.free()


def test_a_session_that_attaches_no_gpu_still_counts_and_reads_them(library, scope):
    nvml.init(attach=False)
    assert not isinstance(reading.read(nvml.gpu_count() - 1, scope), reading.Failed)
    nvml.shutdown()
