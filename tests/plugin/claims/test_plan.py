import collections
import copy
import dataclasses

import hypothesis
import msgspec
import pytest
from hypothesis import strategies as st
from msgspec.structs import replace

from gpu_dra.claims import plan
from gpu_dra.claims.claim import Allocation, ClaimRef, Config
from gpu_dra.claims.demand import Demand
from gpu_dra.claims.features.mps import JoinMps
from gpu_dra.claims.features.time_slice import INTERVALS, SetTimeSlice
from gpu_dra.errors import PluginError
from gpu_dra.mps.folder import Settings
from tests.rig import NODE_NAME, result
from tests.sharing import entry, mps, share, time_slice


@pytest.fixture
def planned(rig):
    def planned(*results, config=()):
        configs = msgspec.convert(config, tuple[Config, ...])
        allocation = plan.own_part(Allocation(results, configs), NODE_NAME)
        return plan.plan(
            Demand.of(ClaimRef("u1"), allocation, rig.snapshot, rig.lifecycle.node.site)
        ).record

    return planned


def test_each_result_gets_its_main_request_and_its_own_id_first(planned):
    record = planned(result("gpu-0", request="a"), result("gpu-3", request="b/fallback"))
    assert [(grant.request, grant.cdi_ids) for grant in record.grants] == [
        ("a", ("k8s.gpu.nvidia.com/claim=u1-gpu-0", "k8s.gpu.nvidia.com/driver=files")),
        ("b", ("k8s.gpu.nvidia.com/claim=u1-gpu-3", "k8s.gpu.nvidia.com/driver=files")),
    ]


def test_results_of_other_drivers_and_nodes_are_skipped(planned, uuids):
    record = planned(
        result("gpu-0", driver="nic.example.com"), result("gpu-1", pool="other"), result("gpu-2")
    )
    assert record.held == (uuids["gpu-2"],)
    assert [device.target.name for device in record.steps[0].devices] == ["gpu-2"]


def test_a_gpu_that_a_claim_owns_and_watches_is_held_and_in_the_spec_once(planned, uuids):
    record = planned(result("gpu-0"), result("gpu-0", request="watch", admin_access=True))
    assert (len(record.grants), len(record.steps[0].devices)) == (2, 1)
    assert record.held == (uuids["gpu-0"],)


@pytest.mark.parametrize(
    ("only", "complaint"),
    [
        (result("gpu-9"), r"gpu-9 is not among this node's devices \(gpu-0, gpu-1, gpu-2, gpu-3\)"),
        (result("gpu-0", pool="other"), r"on node test-node \(gpu-0 is in pool other\)"),
        (result("gpu-0", driver="nic.example.com"), "no gpu.nvidia.com device"),
    ],
)
def test_a_claim_that_this_node_cannot_serve_says_why(planned, only, complaint):
    with pytest.raises(PluginError, match=complaint):
        planned(only)


def intervals(record):
    names = {grant.gpu_uuid: grant.device for grant in record.grants}
    return {names[s.gpu_uuid]: s.value for s in record.steps if isinstance(s, SetTimeSlice)}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ([], {}),
        ([time_slice("Long")], {"gpu-0": "Long", "gpu-1": "Long"}),
        ([time_slice("Long", "a"), time_slice("Short")], {"gpu-0": "Short", "gpu-1": "Short"}),
        ([time_slice("Short"), time_slice("Long", "a")], {"gpu-0": "Long", "gpu-1": "Short"}),
        (
            [time_slice("Long", "a"), time_slice("Short", source="FromClass")],
            {"gpu-0": "Long", "gpu-1": "Short"},
        ),
        ([time_slice("Long", source="FromClass"), entry(None, "a")], {"gpu-1": "Long"}),
        ([time_slice("Long", "b")], {"gpu-1": "Long"}),
        ([time_slice("Long", "b/second")], {"gpu-1": "Long"}),
        ([time_slice("Long", "b/first")], {}),
        (
            [time_slice("Long", "a"), mps(kind="MigDeviceConfig"), entry(kind="VfioDeviceConfig")],
            {"gpu-0": "Long"},
        ),
        ([entry({"strategy": "TimeSlicing", "timeSlicingConfig": {}}, "a")], {"gpu-0": "Default"}),
        ([{"opaque": {"driver": "nic.example.com", "parameters": {"sharing": 1}}}], {}),
    ],
    ids=[
        *("none", "for all", "naming gives no priority", "the later wins", "the claim's wins"),
        *("no merging", "a parent request", "its subrequest", "another subrequest"),
        *("other kinds", "the default", "another driver's"),
    ],
)
def test_one_config_holds_for_each_device(planned, config, expected):
    record = planned(
        result("gpu-0", request="a"), result("gpu-1", request="b/second"), config=config
    )
    assert intervals(record) == expected


def test_the_gpus_of_one_config_get_one_daemon_with_limits_by_sorted_uuid(planned, uuids):
    names = sorted(["gpu-0", "gpu-1", "gpu-2"], key=uuids.get)
    limits = {"0": "1536Mi", uuids[names[2]]: 3_000_000_000}
    config = [mps("gpu", threads=0, memory="10Gi", per_device=limits), mps("other", threads=7)]
    record = planned(*map(result, sorted(names)), result("gpu-3", request="other"), config=config)
    daemons = [step for step in record.steps if isinstance(step, JoinMps)]
    assert [([target.name for target in step.targets], step.settings) for step in daemons] == [
        (names, Settings(None, (1536, 10240, 2861))),
        (["gpu-3"], Settings(7, (None,))),
    ]


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (
            mps("gpu", kind="MigDeviceConfig"),
            r"\.kind: MigDeviceConfig does not fit gpu-0; allowed: GpuConfig",
        ),
        (mps(per_device={"1": "1Gi"}), r"Limit\['1'\]: it is none of .*; allowed: GPU-\S+, 0$"),
        (
            time_slice("long", source="FromClass"),
            r"^the class's config\[0\].opaque.parameters.sharing",
        ),
    ],
)
def test_a_config_that_does_not_fit_the_devices_is_refused(planned, config, complaint):
    with pytest.raises(PluginError, match=complaint):
        planned(result("gpu-0"), config=[config])


def test_multi_user_is_refused_before_volta(rig):
    pascal = replace(rig.snapshot.gpus["gpu-0"], compute_capability=(6, 1))
    allocation = Allocation((result("gpu-0"),), (msgspec.convert(mps(multi_user=True), Config),))
    snapshot = dataclasses.replace(rig.snapshot, found=(pascal,))
    with pytest.raises(PluginError, match="multiUser: gpu-0 is older than Volta"):
        plan.plan(Demand.of(ClaimRef("u1"), allocation, snapshot, rig.lifecycle.node.site))


def test_a_request_that_would_need_two_daemons_is_refused(planned):
    with pytest.raises(PluginError, match="can reach only one MPS daemon"):
        planned(result("gpu-0", **share()), result("gpu-1", **share()), config=[mps()])


@pytest.mark.parametrize(
    "fields",
    [{"share_id": "../x"}, share(memory="1 Gi"), share(memory="-1Gi")],
    ids=["id", "unreadable", "negative"],
)
def test_a_share_that_no_scheduler_makes_is_refused(planned, fields):
    with pytest.raises(PluginError, match="share"):
        planned(result("gpu-0", **fields))


WORDS = [
    *("sharing", "strategy", "MPS", "TimeSlicing", "mpsConfig", "timeSlicingConfig", "interval"),
    *("Long", "multiUser", "0", "10Gi", "1e3", "1Gi\nquit", "$(x)", "\ud800", "x` - at `$.kind`"),
]
texts = st.sampled_from(WORDS) | st.text(max_size=8)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.integers(0, 100) | texts
values = st.recursive(
    scalars, lambda x: st.lists(x, max_size=2) | st.dictionaries(texts, x, max_size=3)
)


@st.composite
def nearly_valid(draw):
    """Arbitrary JSON alone would seldom get past the first field."""
    valid = [
        time_slice("Long"),
        mps(threads=5, memory="1Gi", per_device={"0": 1 << 30}, multi_user=True),
    ]
    place = parameters = copy.deepcopy(draw(st.sampled_from(valid))["opaque"]["parameters"])
    key = draw(st.sampled_from(["sharing"] * 8 + ["kind", "apiVersion"]))
    while isinstance(place[key], dict) and draw(st.integers(0, 5)):
        place = place[key]
        key = draw(st.sampled_from(sorted(place)))
    place[draw(st.sampled_from([key] * 4) | texts)] = draw(scalars | values)
    return parameters


def test_any_json_as_a_config_gives_a_plan_of_checked_values_or_that_claims_error(planned):
    outcomes = collections.Counter()

    @hypothesis.settings(max_examples=1000)
    @hypothesis.given(values | nearly_valid() | nearly_valid())
    def check(parameters):
        try:
            config = {"opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}}
            steps = planned(result("gpu-0"), config=[config]).steps
        except PluginError as error:
            text, steps = str(error), ()
        if not steps:
            assert text.startswith("config[0].opaque.parameters")
            assert (text.isprintable(), len(text.encode()) < 1000) == (True, True)
        for step in steps:
            if isinstance(step, JoinMps):
                [limit] = step.settings.memory_mib
                assert step.settings.thread_percentage in (None, *range(1, 101))
                assert limit is None or (type(limit) is int and 1 <= limit <= 1 << 24)
            elif isinstance(step, SetTimeSlice):
                assert step.value in INTERVALS
        outcomes[bool(steps)] += 1

    check()
    assert min(outcomes[True], outcomes[False]) > 20
