import itertools
import threading
import uuid
from concurrent import futures

from gpu_dra.mock.plugin import wait_for
from tests.e2e import cluster


def test_pods_start_and_stop_without_a_failure_while_instances_replace_each_other(
    space, plugin, new_plugin, api
):
    done, finished = threading.Event(), []

    def churn(worker):
        for turn in itertools.count():
            pod = space.pod(f"pod-{worker}-{turn}")
            # A failed call would be retried only after a minute.
            space.wait_running(pod, seconds=30)
            space.delete(pod, seconds=30)
            finished.append(pod)
            if done.is_set():
                return

    def let_pods_pass():
        enough = len(finished) + 3
        wait_for(lambda: len(finished) >= enough or any(w.done() for w in workers), "pods", 60)

    slices = api.request("GET", cluster.SLICES, dict)["items"]
    instances = [plugin]
    try:
        with futures.ThreadPoolExecutor() as threads:
            workers = [threads.submit(churn, worker) for worker in range(4)]
            try:
                for _ in range(3):
                    let_pods_pass()
                    instances.append(new_plugin(pod_uid=str(uuid.uuid4())))
                    instances[-1].start()
                    cluster.wait_registered(instances[-1])
                    assert instances[-2].stop() == 0
                let_pods_pass()
            finally:
                done.set()
        for worker in workers:
            worker.result()
    finally:
        for instance in instances:
            instance.stop()

    assert space.events("FailedPrepareDynamicResources") == []
    assert all('"prepared"' in i.log() and "ERROR" not in i.log() for i in instances)
    assert api.request("GET", cluster.SLICES, dict)["items"] == slices
    assert list(cluster.KUBELET_ROOT.glob("plugins*/**/*.sock")) == []
