from gpu_dra.background import Background


def test_a_thread_that_dies_ends_the_plugin_with_a_failure(caplog):
    background = Background()
    background.repeat("doomed", lambda: 1 / 0)
    assert background.wait() == 1
    assert background.stopping.is_set()
    assert caplog.records[-1].fields == {"thread": "doomed"}
