"""A replica's in-memory copy of the catalog, which follows the event log."""

import asyncio
from collections import deque
from itertools import islice

from lorafleet.catalog import Event, Version
from lorafleet.fleet import InventoryEntry
from lorafleet.licensing import Licensing
from lorafleet.registry.edits import HINT_KINDS
from lorafleet.registry.event_log import LoggedEvent
from lorafleet.registry.event_store import Changes, EventStore
from lorafleet.registry.license_store import TERMS_KINDS
from lorafleet.resolving import CatalogEntry, CatalogUpdate, LogPosition

#: How far back a follower may be and still get changes, rather than a snapshot.
REMEMBERED_EVENTS = 10_000


class Feed:
    """Followers keep only a position, so a slow one costs no memory and delays nobody.

    It belongs to the event loop's thread.
    """

    def __init__(self, store: EventStore, remembered: int = REMEMBERED_EVENTS) -> None:
        self.catalog: dict[str, CatalogEntry] = {}
        self.licensing = Licensing()
        self.position = LogPosition()
        self._store = store
        self._remembered = remembered
        self._recent: deque[LoggedEvent] = deque(maxlen=remembered)
        self._moved = asyncio.Event()
        self._reading = asyncio.Lock()
        self._reads_begun = 0
        self._last_read_done = 0

    async def refresh(self) -> None:
        """Catch up with every write committed before this call. Waiting callers share a read."""
        begun_before = self._reads_begun
        async with self._reading:
            if self._last_read_done > begun_before:
                return
            position = self.position if self._last_read_done else None
            self._reads_begun += 1
            self._apply(await asyncio.to_thread(self._store.changes, position, self._remembered))
            self._last_read_done = self._reads_begun

    async def moved_from(self, position: LogPosition) -> None:
        while self.position == position:
            await self._moved.wait()

    def update_from(self, position: LogPosition | None, pool: str) -> CatalogUpdate:
        """What a follower at this position lacks. One that is off our log gets a snapshot."""
        terms = self.licensing.terms(pool)
        if position is None or not self._has(position):
            entries = tuple(self.catalog.values())
            return CatalogUpdate(self.position, entries, snapshot=True, terms=terms)
        events = self.events_after(position.revision)
        names = {event.name for event in events if event.name and event.kind not in HINT_KINDS}
        return CatalogUpdate(
            self.position,
            entries=tuple(self.catalog[name] for name in names if name in self.catalog),
            removed=tuple(name for name in names if name not in self.catalog),
            terms=terms if any(event.kind in TERMS_KINDS for event in events) else None,
        )

    def version_of(self, held: InventoryEntry) -> Version | None:
        """None if its adapter was deleted. Any thread may ask, since entries are never changed."""
        entry = self.catalog.get(held.name)
        return entry.versions.get(held.version) if entry else None

    def events_after(self, revision: int) -> list[Event]:
        """The remembered events after a revision, oldest first."""
        count = max(0, self.position.revision - revision)
        return [logged.event for logged in islice(reversed(self._recent), count)][::-1]

    def _has(self, position: LogPosition) -> bool:
        behind = self.position.revision - position.revision
        if position.revision == 0:
            return behind == len(self._recent)
        return 0 <= behind < len(self._recent) and self._recent[-1 - behind].position == position

    def _apply(self, changes: Changes) -> None:
        if changes.whole:
            self._recent.clear()
            self.catalog = changes.entries
        else:
            for name in {logged.event.name for logged in changes.events} - changes.entries.keys():
                self.catalog.pop(name, None)
            self.catalog.update(changes.entries)
        self.licensing = changes.licensing or self.licensing
        self._recent.extend(changes.events)
        position = self._recent[-1].position if self._recent else LogPosition()
        if position != self.position:
            self.position = position
            self._moved.set()
            self._moved = asyncio.Event()
