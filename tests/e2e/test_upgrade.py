import uuid

from tests.e2e import cluster


def test_pods_start_and_stop_without_a_failure_while_instances_replace_each_other(
    space, plugin, new_plugin, api
):
    slices = api.request("GET", cluster.SLICES, dict)["items"]
    instances = [plugin]
    try:
        with cluster.churning(space) as let_pods_pass:
            for _ in range(3):
                let_pods_pass()
                instances.append(new_plugin(pod_uid=str(uuid.uuid4())))
                instances[-1].start()
                cluster.wait_registered(instances[-1])
                assert instances[-2].stop() == 0
            let_pods_pass()
    finally:
        for instance in instances:
            instance.stop()

    assert space.events("FailedPrepareDynamicResources") == []
    assert all('"prepared"' in i.log() and "ERROR" not in i.log() for i in instances)
    assert api.request("GET", cluster.SLICES, dict)["items"] == slices
    assert list(cluster.KUBELET_ROOT.glob("plugins*/**/*.sock")) == []
