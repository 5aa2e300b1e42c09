"""Keeps a catalog replica in memory, by following the event log."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import islice

from lorafleet.catalog import Event, Version
from lorafleet.catalog.entries import CatalogEntry, CatalogUpdate, EntryChange, LogPosition
from lorafleet.catalog.license_policy import Licensing
from lorafleet.errors import UnavailableError
from lorafleet.fleet import InventoryEntry
from lorafleet.registry.catalog.edits import HINT_KINDS, Commit
from lorafleet.registry.catalog.license_store import TERMS_KINDS
from lorafleet.registry.db import event_log
from lorafleet.registry.db.database import SchemaChangedError
from lorafleet.registry.db.event_log import LoggedEvent
from lorafleet.registry.feed.store import Changes, EventStore
from lorafleet.tokens import Token

#: How far back a follower may be and still get changes, rather than a snapshot.
REMEMBERED_EVENTS = 10_000

#: A feed that found no write under way this recently answers reads, and a write is acknowledged no
#: sooner than this after it showed itself. So a read on any replica sees every acknowledged write,
#: whatever the replicas' clocks say. A query must fit in half of this, or busy callers wait for it.
FRESH_SECONDS = 0.004
#: How long a read waits for the database before it answers from memory.
_PATIENCE_SECONDS = 2.0


class Feed:
    """The catalog, licence terms and tokens in memory, with the log's most recent events.

    Streams follow it by keeping only a position, so a slow one costs no memory and delays nobody.
    Use it only on the event loop's thread.
    """

    def __init__(self, store: EventStore, remembered: int = REMEMBERED_EVENTS) -> None:
        self.catalog: dict[str, CatalogEntry] = {}
        self.licensing = Licensing()
        #: The keys are the hashes of the secrets.
        self.tokens: dict[str, Token] = {}
        self.position = LogPosition()
        #: Each is called with the digests of versions that were deleted. Others may have them too.
        self.on_deleted: list[Callable[[list[str]], None]] = []
        #: Each is called when the whole catalog was read again, as it is after a restore.
        self.on_reloaded: list[Callable[[], None]] = []
        self._store = store
        self._remembered = remembered
        self._recent: deque[LoggedEvent] = deque(maxlen=remembered)
        self._moved = asyncio.Event()
        self._tokens_changed = asyncio.Event()
        # The feed has its own thread, since the shared ones may all wait for the log's lock.
        self._thread = ThreadPoolExecutor(1, "lorafleet-feed")
        self._probe = store.probe(self._thread)
        self._reading: asyncio.Task[None] | None = None
        self._next_read: asyncio.Future[Exception | None] | None = None
        self._has_read = False
        #: When the last read began that found no write under way, and when the present one did.
        self._quiet_time = -math.inf
        self._attempt_time = 0.0
        self._failure: Exception | None = None

    async def sync(self) -> None:
        """Read every write that was committed before this call. Waiting callers share a read."""
        if failure := await asyncio.shield(self._ask_for_read()):
            raise failure

    async def sync_if_stale(self) -> None:
        """Read every acknowledged write, unless the database does not answer."""
        now = time.monotonic()
        if (age := now - self._quiet_time) < FRESH_SECONDS:
            if age > FRESH_SECONDS / 2 and self._reading is None:
                self._ask_for_read()  # Reading early spares a busy caller's next call the wait.
            return
        is_stuck = self._reading is not None and now - self._attempt_time > _PATIENCE_SECONDS
        if not self._failure and not is_stuck:
            with suppress(UnavailableError, TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self.sync()
        if isinstance(self._failure, SchemaChangedError):  # newer replicas go on without us
            raise SchemaChangedError(*self._failure.args)

    async def wait_until_write_is_visible(self, commit: Commit | None = None) -> None:
        """Call this between a commit and its reply, so that every replica's next read sees it."""
        visible = ((commit and commit.announced) or time.monotonic()) + FRESH_SECONDS
        if commit and commit.start == self.position and self._reading is None:
            self._apply(Changes(commit.events, commit.entries, None, None, whole=False))
        else:
            with suppress(UnavailableError):  # the next poll makes up for it
                await self.sync()
        while (remaining := visible - time.monotonic()) > 0:
            await asyncio.sleep(remaining)

    def close(self) -> None:
        if self._reading:
            self._reading.cancel()
            self._reading.add_done_callback(lambda _: self._probe.close())
        else:
            self._probe.close()
        self._thread.shutdown(wait=False)

    async def moved_from(self, position: LogPosition) -> None:
        while self.position == position:
            await self._moved.wait()

    async def tokens_changed(self, timeout: float) -> None:
        """Wait for a change to the tokens. Other writes do not wake the caller."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._tokens_changed.wait()

    def update_from(
        self, position: LogPosition | None, pool: str, *, whole_entries: bool = False
    ) -> CatalogUpdate:
        """Return what a follower lacks, or a snapshot if the recent log lacks its position."""
        terms = self.licensing.terms(pool)
        if position is None or not self._has(position):
            snapshot = tuple(self.catalog.values())
            return CatalogUpdate(self.position, snapshot, snapshot=True, terms=terms)
        missed = [e for e in self._after(position.revision) if e.event.kind not in HINT_KINDS]
        entries, removed, changes = [], [], []
        for name, numbers in event_log.touched(missed).items():
            if (entry := self.catalog.get(name)) is None:
                removed.append(name)
            elif numbers is None or whole_entries:
                entries.append(entry)
            else:
                changes.append(EntryChange.of(entry, sorted(numbers)))
        has_terms = any(logged.event.kind in TERMS_KINDS for logged in missed)
        return CatalogUpdate(
            self.position,
            tuple(entries),
            tuple(removed),
            terms=terms if has_terms else None,
            changes=tuple(changes),
        )

    def version_of(self, held: InventoryEntry) -> Version | None:
        """Return None if the adapter was deleted. Any thread may ask: entries are immutable."""
        entry = self.catalog.get(held.name)
        return entry.versions.get(held.version) if entry else None

    def events_after(self, revision: int) -> list[Event]:
        """The remembered events after a revision, oldest first."""
        return [logged.event for logged in self._after(revision)]

    def forget_events(self, before: datetime) -> None:
        """Trim the remembered events as the log is trimmed. The newest is the feed's position."""
        while len(self._recent) > 1 and self._recent[0].event.create_time < before:
            self._recent.popleft()

    def _after(self, revision: int) -> list[LoggedEvent]:
        count = max(0, self.position.revision - revision)
        return list(islice(reversed(self._recent), count))[::-1]

    def _ask_for_read(self) -> asyncio.Future[Exception | None]:
        if self._next_read is None:
            self._next_read = asyncio.get_running_loop().create_future()
        if self._reading is None:
            self._reading = asyncio.create_task(self._read_while_asked())
        return self._next_read

    async def _read_while_asked(self) -> None:
        while (waiters := self._next_read) is not None:
            self._next_read, self._attempt_time = None, time.monotonic()
            position = self.position if self._has_read else None
            try:
                changes, is_quiet = await self._read(position)
            except Exception as error:
                self._failure = error
            else:
                if changes:
                    self._apply(changes)
                self._has_read, self._failure = True, None
                if is_quiet:
                    self._quiet_time = self._attempt_time
            waiters.set_result(self._failure)
        self._reading = None

    async def _read(self, position: LogPosition | None) -> tuple[Changes | None, bool]:
        newest_id, is_quiet = await self._probe.ask()
        if position is not None and position.event_id == newest_id:
            return None, is_quiet
        read = partial(self._store.changes, position, self.catalog, self._remembered)
        return await asyncio.get_running_loop().run_in_executor(self._thread, read), is_quiet

    def _has(self, position: LogPosition) -> bool:
        behind = self.position.revision - position.revision
        if position.revision == 0:
            return behind == len(self._recent)
        return 0 <= behind < len(self._recent) and self._recent[-1 - behind].position == position

    def _apply(self, changes: Changes) -> None:
        if changes.whole:
            self._recent.clear()
            self.catalog = changes.entries
            for reloaded in self.on_reloaded:
                reloaded()
        else:
            for name in {logged.event.name for logged in changes.events} & self.catalog.keys():
                old, new = self.catalog[name], changes.entries.get(name)
                if new is None:
                    del self.catalog[name]
                if deleted := _deleted_digests(old, new):
                    for listener in self.on_deleted:
                        listener(deleted)
            self.catalog.update(changes.entries)
        self.licensing = changes.licensing or self.licensing
        if changes.tokens is not None:
            self.tokens = changes.tokens
            self._tokens_changed.set()
            self._tokens_changed = asyncio.Event()
        self._recent.extend(changes.events)
        position = self._recent[-1].position if self._recent else LogPosition()
        if position != self.position:
            self.position = position
            self._moved.set()
            self._moved = asyncio.Event()


def _deleted_digests(old: CatalogEntry, new: CatalogEntry | None) -> list[str]:
    if new is None:
        return [version.digest for version in old.versions.values()]
    differing = old.versions.among(old.versions.differences(new.versions))
    return [version.digest for version in differing if version.number not in new.versions]
