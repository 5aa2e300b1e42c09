"""Turns the state of the cache and the pins into reports for the registry."""

import threading
from collections.abc import Callable, Iterator, Sequence

from lorafleet.catalog import Version
from lorafleet.fleet import InventoryEntry, Report, State
from lorafleet.worker_agent.cache import Cache
from lorafleet.worker_agent.pins import Pins
from lorafleet.worker_agent.slots import Status, VersionKey


class Inventory:
    """A report costs as much as what changed, however much is resident."""

    def __init__(self, worker: str, cache: Cache, pins: Pins) -> None:
        #: Called when there is something new to report.
        self.on_news: Callable[[], None] = lambda: None
        self._worker = worker
        self._cache = cache
        self._pins = pins
        self._stale_lock = threading.Lock()
        self._stale: set[str] = set()
        self._reporting = threading.Lock()
        self._reported: dict[str, dict[VersionKey, InventoryEntry]] = {}
        cache.contents.on_change = pins.on_change = self._mark

    def has_news(self) -> bool:
        return bool(self._stale)

    def changes(self) -> Report:
        """What changed since the last report."""
        with self._reporting:
            return self._changes()

    def everything(self) -> Report:
        with self._reporting:
            report = self._changes()
            entries = tuple(entry for known in self._reported.values() for entry in known.values())
        return Report(report.device_used_bytes, report.host_used_bytes, entries)

    def _changes(self) -> Report:
        with self._stale_lock:
            stale, self._stale = self._stale, set()
        changed: dict[VersionKey, InventoryEntry] = {}
        removed: list[VersionKey] = []
        for digest in stale:
            found = _entries(self._worker, self._cache.status(digest), self._pins.of(digest))
            now = {(entry.name, entry.version): entry for entry in found}
            before = self._reported.pop(digest, {})
            changed |= {key: entry for key, entry in now.items() if before.get(key) != entry}
            removed += before.keys() - now.keys()
            if now:
                self._reported[digest] = now
        used = self._cache.usage()
        return Report(used.device, used.host, tuple(changed.values()), tuple(removed))

    def _mark(self, digest: str) -> None:
        with self._stale_lock:
            was_quiet = not self._stale
            self._stale.add(digest)
        if was_quiet:
            self.on_news()


def _entries(
    worker: str, status: Status | None, pins: Sequence[tuple[Version, str]]
) -> Iterator[InventoryEntry]:
    status = status or Status((), State.WANTED, None, "")
    pin_errors = {version.ref: error for version, error in pins}
    for version in (*status.versions, *(version for version, _ in pins)):
        # A pin that is not met has failed, even if requests happen to keep its version resident.
        pin_error = pin_errors.get(version.ref)
        yield InventoryEntry(
            worker=worker,
            name=version.name,
            version=version.number,
            digest=version.digest,
            state=State.FAILED if pin_error else status.state,
            tier=status.tier,
            pinned=version.ref in pin_errors,
            size_bytes=version.size_bytes,
            error=pin_error or status.error,
        )
