import threading
import time
from concurrent import futures

import pytest
from msgspec.structs import replace

from gpu_dra.cluster.claims import ClaimReader
from gpu_dra.deadline import Deadline
from gpu_dra.errors import PluginError
from gpu_dra.mock.api_store import Refusal
from gpu_dra.mock.plugin import wait_for
from tests.rig import result


@pytest.fixture
def fetch(api):
    reader = ClaimReader(api, "test-node")
    return lambda claim, seconds=20: reader.fetch(claim, Deadline.after(seconds))


def refuse(server, failure, times):
    def before_request(method, path):
        if len(server.requests) <= times:
            raise failure

    server.before_request = before_request


def test_one_request_fetches_the_allocation(fetch, server):
    claim = server.allocate("a", "gpu-0", {"device": "gpu-1", "adminAccess": True, "new": 1})
    assert fetch(claim).results == (result("gpu-0"), result("gpu-1", admin_access=True))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("devices", "change", "complaint"),
    [
        ((), {}, "not allocated"),
        (("gpu-0",), {"uid": "earlier"}, "was replaced"),
        (("gpu-0",), {"name": "../../secrets/a"}, "no namespace and name"),
        (("gpu-0",), {"name": ""}, "no namespace and name"),
    ],
)
def test_a_claim_that_is_not_the_one_asked_for_is_refused(
    fetch, server, devices, change, complaint
):
    with pytest.raises(PluginError, match=complaint):
        fetch(replace(server.allocate("a", *devices), **change))


@pytest.mark.parametrize("failure", [ConnectionResetError(), Refusal(503, "x"), Refusal(429, "x")])
def test_a_short_outage_is_waited_out(fetch, server, failure):
    refuse(server, failure, times=3)
    assert fetch(server.allocate("a", "gpu-0")).results


def test_a_server_that_asks_for_a_pause_gets_it(fetch, server):
    refuse(server, Refusal(429, "busy", retry_after=1), times=2)
    start = time.monotonic()
    assert fetch(server.allocate("a", "gpu-0")).results
    assert time.monotonic() - start >= 2


def test_a_pause_ends_when_the_kubelet_hangs_up(api, server):
    refuse(server, Refusal(429, "busy", retry_after=50), times=1)
    answers = iter([True] * 6)
    deadline = Deadline.after(100, is_wanted=lambda: next(answers, False))
    with pytest.raises(PluginError, match="ran out of time"):
        ClaimReader(api, "test-node").fetch(server.allocate("a", "gpu-0"), deadline)
    assert time.monotonic() < deadline.end - 60


def test_a_pause_that_outlasts_the_call_fails_it_at_once(fetch, server):
    refuse(server, Refusal(429, "busy", retry_after=30), times=1)
    with pytest.raises(PluginError, match="429: busy"):
        fetch(server.allocate("a", "gpu-0"))


def test_a_long_outage_ends_at_the_deadline_with_its_cause(fetch, server):
    refuse(server, ConnectionResetError(), times=10_000)
    with pytest.raises(PluginError, match=r"API server at http://127\.0\.0\.1:\d+ is unreachable"):
        fetch(server.allocate("a", "gpu-0"), seconds=0.5)


def test_a_missing_permission_fails_at_once(fetch, server):
    refuse(server, Refusal(403, "forbidden"), times=1)
    with pytest.raises(PluginError, match=r"403: forbidden; check .* RBAC"):
        fetch(server.allocate("a", "gpu-0"))


def test_slow_requests_do_not_use_up_the_connections(fetch, server):
    may_answer = threading.Event()
    server.before_request = lambda method, path: "slow" in path and may_answer.wait(60)
    with futures.ThreadPoolExecutor(120) as threads:
        slow = [threads.submit(fetch, server.allocate(f"slow-{n}", "gpu-0")) for n in range(120)]
        try:
            wait_for(lambda: len(server.requests) >= 100, "the slow requests")
            assert fetch(server.allocate("quick", "gpu-0"), seconds=4).results
            assert not any(call.done() for call in slow)
        finally:
            may_answer.set()


def test_only_the_api_servers_own_word_makes_a_claim_gone(api, server):
    def is_gone(claim):
        return ClaimReader(api, "test-node").is_gone(claim, Deadline.after(0.3))

    there, deleted = server.allocate("a", "gpu-0"), server.allocate("b", "gpu-0")
    server.delete(deleted)
    claims = [there, deleted, replace(there, uid="earlier"), server.allocate("deallocated")]
    assert list(map(is_gone, claims)) == [False, True, True, True]

    for failure in (Refusal(404, "no such API"), Refusal(403, "x"), ConnectionResetError()):
        refuse(server, failure, times=10_000)
        for claim in (deleted, replace(deleted, name="")):
            with pytest.raises(PluginError):
                is_gone(claim)
