"""A real agent's requests, as the registry comes to know them."""

from dataclasses import astuple

from lorafleet.leases.callers import lasting_leases
from lorafleet.worker_agent.history import outbox, recorder
from lorafleet.worker_agent.sync import stream
from tests.support.waiting import wait_until


def use(agent, names):
    for name in names:
        agent.acquire(name).release()
        # A release can end on another thread, and its time decides what is evicted next.
        wait_until(lambda: not agent._cache.stats().leases)


def counted(client):
    """The one worker's requests, misses, evictions and loads."""
    [cache] = client.caches()
    return astuple(cache.counts)[:4]


def test_counts_outlive_evictions_and_restarts_of_both_sides(
    registry, client, publish, start_agent
):
    [size] = {publish(name).size_bytes for name in "abc"}
    settings = {"device_memory": 2 * size, "host_memory": 4 * size}
    agent = start_agent(**settings)

    use(agent, "abc" * 10 + "ccc")
    with lasting_leases():
        use(agent, "c")
    agent.sync()
    [cache] = client.caches()
    assert counted(client) == (33, 30, 28, 3)
    assert 0 < cache.counts.slowest_load_seconds < cache.counts.load_seconds
    assert cache.estimate.rates == (30 / 33, 30 / 33, 3 / 33, 3 / 33)

    registry.stop()
    use(agent, "cc")
    registry.start()
    wait_until(lambda: not agent.staleness)
    agent.close()  # The new stream has repeated the first batch.
    assert counted(client) == (35, 30, 28, 3)

    agent = start_agent(**settings)
    agent.acquire_stack(["a", "b"]).release()
    agent.sync()
    assert counted(client) == (37, 32, 28, 5)


def test_counts_arrive_unasked_and_the_estimate_knows_of_pins(
    client, publish, start_agent, monkeypatch
):
    monkeypatch.setattr(recorder, "_READ_SECONDS", 0.01)
    monkeypatch.setattr(outbox, "BATCH_SECONDS", 0.01)
    monkeypatch.setattr(outbox, "_STRETCH_SECONDS", 0)
    monkeypatch.setattr(stream, "_HEARTBEAT_SECONDS", 0.05)
    [size] = {publish(name).size_bytes for name in "abp"}
    agent = start_agent(device_memory=2 * size, host_memory=4 * size)
    agent.sync()
    client.pin("p", wait=True)

    use(agent, "abp" * 10)

    wait_until(lambda: counted(client) == (30, 20, 19, 3))
    assert client.caches()[0].estimate.rates == (1, 20 / 30, 2 / 30, 2 / 30)
