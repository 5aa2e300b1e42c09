"""When a read waits for the database, with a clock and a database that the test holds still."""

import asyncio
from types import SimpleNamespace

import pytest

from lorafleet.registry.feed import feed as feed_module
from lorafleet.registry.feed.feed import FRESH_SECONDS, Feed


@pytest.mark.parametrize(
    ("ages", "queries", "waits"),
    [([0.4], 0, False), ([0.6], 1, False), ([0.6, 0.9], 1, False), ([0.6, 1.1], 1, True)],
)
def test_ageing_copy_is_renewed_early_but_never_used_late(monkeypatch, ages, queries, waits):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(feed_module, "time", clock)

    async def scenario():
        asked, may_answer = [], asyncio.Event()

        async def ask():
            asked.append(clock.monotonic())
            await may_answer.wait()
            return feed.position.event_id, True

        probe = SimpleNamespace(ask=ask, close=lambda: None)
        feed = Feed(SimpleNamespace(probe=lambda thread: probe, changes=lambda *_: None))
        may_answer.set()
        await feed.sync()
        asked.clear()
        may_answer.clear()

        for age in ages:
            clock.monotonic = lambda age=age: age * FRESH_SECONDS
            read = asyncio.create_task(feed.sync_if_stale())
            await asyncio.sleep(0.01)
        assert (len(asked), not read.done()) == (queries, waits)
        may_answer.set()
        await read
        feed.close()

    asyncio.run(scenario())
