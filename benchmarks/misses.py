"""Misses: from S3 to verified tensors, beside other ways of loading."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle

from benchmarks.measuring import Row, interleaved, timed
from benchmarks.peers import Peers, touch
from benchmarks.rig import Published, Rig
from benchmarks.shapes import LARGE, MEDIUM, SMALL, Shape
from lorafleet.worker_agent import Agent

_ROUNDS = {SMALL: 31, MEDIUM: 21, LARGE: 7}
_IN_A_ROW = {SMALL: 24, MEDIUM: 8, LARGE: 4}
_DOWNLOAD = "`download_file` + `load_file`"
_HASHED = "the same with sha256"


def one_miss(rig: Rig, shapes: Sequence[Shape]) -> Iterator[Row]:
    for shape in shapes:
        for latency, where in ((0.0, "loopback"), (0.03, "+30 ms")):
            published = rig.published(shape)
            with rig.latency(latency), _full_cache(rig, published, host_slots=10) as miss:
                peers = _peers(rig, published)
                runs = {
                    "ours": lambda miss=miss: timed(miss),
                    _DOWNLOAD: _then_tidy(peers.download, peers),
                    _HASHED: _then_tidy(peers.download_and_hash, peers),
                    "the streamer, used plainly": lambda peers=peers: timed(peers.streamer),
                    "raw ranged GETs": lambda peers=peers: timed(peers.ranged_gets),
                }
                seconds = interleaved(runs, _ROUNDS[shape], _pause(published))
            ours = seconds.pop("ours")
            for beside, theirs in seconds.items():
                target = {_DOWNLOAD: 1.5, _HASHED: 2.0}.get(beside)
                yield Row(f"one miss, {shape.label}, {where}", beside, ours, theirs, target)


def unprepared(rig: Rig, shapes: Sequence[Shape]) -> Iterator[Row]:
    """The misses that find no pages ready: a new agent's first, and those of a very small tier."""
    for shape in shapes:
        published = rig.published(shape)
        peers = _peers(rig, published)

        def first_load(published: Published = published) -> float:
            with rig.agent(name="new", device_memory=published.size) as agent:
                time.sleep(1)
                return timed(lambda: _use(agent, published.names[0]))

        with _full_cache(rig, published, host_slots=3) as miss:
            runs = {
                "one miss, host tier of three": lambda miss=miss: timed(miss),
                "first load of a new agent": first_load,
                _DOWNLOAD: _then_tidy(peers.download, peers),
            }
            seconds = interleaved(runs, 7, _pause(published))
        theirs = seconds.pop(_DOWNLOAD)
        for what, ours in seconds.items():
            yield Row(f"{what}, {shape.label}", _DOWNLOAD, ours, theirs)


def back_to_back(rig: Rig, shapes: Sequence[Shape]) -> Iterator[Row]:
    for shape in shapes:
        published, count = rig.published(shape), _IN_A_ROW[shape]
        peers = _peers(rig, published)

        def theirs(peers: Peers = peers) -> None:
            peers.download_and_hash()
            peers.remove_download()

        with _full_cache(rig, published, host_slots=10) as miss:

            def ours(miss: Callable[[], None] = miss, count: int = count) -> float:
                miss()  # uses up the prepared pages, so that all the work falls within the clock
                return timed(miss, count)

            runs = {"ours": ours, "theirs": lambda f=theirs, n=count: timed(f, n)}
            seconds = interleaved(runs, 5, _pause(published))
        beside = "download + sha256 + `load_file`"
        yield Row(f"misses back to back, {shape.label}", beside, *seconds.values(), target=1.3)


@contextmanager
def _full_cache(rig: Rig, published: Published, host_slots: int) -> Iterator[Callable[[], None]]:
    """Yields an action that always misses: it cycles through more names than the tiers hold."""
    size, names = published.size, cycle(published.names)
    assert host_slots < len(published.names)
    with rig.agent(device_memory=2 * size, host_memory=host_slots * size) as agent:
        for _ in range(host_slots + 1):
            _use(agent, next(names))
        yield lambda: _use(agent, next(names))


def _use(agent: Agent, name: str) -> None:
    with agent.acquire(name) as lease:
        touch(lease.tensors)


def _peers(rig: Rig, published: Published) -> Peers:
    return Peers(rig.bucket.bucket, published.key, published.size, rig.memory / "download")


def _then_tidy(load: Callable[[], object], peers: Peers) -> Callable[[], float]:
    def run() -> float:
        seconds = timed(load)
        peers.remove_download()
        return seconds

    return run


def _pause(published: Published) -> float:
    """Long enough for the agent's background work to end, so that no peer's run pays for it."""
    return 0.1 + published.size / 600e6
