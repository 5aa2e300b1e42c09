"""Keeps leased adapters loaded in an engine that is driven by asyncio."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from lorafleet.acquiring import LeaseSource
from lorafleet.engines.request import read_request
from lorafleet.engines.serving.export import Export
from lorafleet.engines.serving.folders import Folders
from lorafleet.engines.serving.roster import Roster, engine_name
from lorafleet.errors import InvalidArgumentError, ModelMismatchError, UnavailableError
from lorafleet.lease import Lease, Selection
from lorafleet.manifest import WEIGHTS_FILE, Layout

log = logging.getLogger(__name__)

#: What an engine's requests carry to get a loaded adapter.
Handle = TypeVar("Handle")


class Slots(Protocol[Handle]):
    """An engine's own cache of adapters."""

    #: How many adapters it keeps in host memory.
    capacity: int

    def plan(self, layout: Layout, adapter: str) -> Export: ...

    async def load(self, name: str, folder: Path, adapter: str) -> Handle:
        """Load a folder. After an error, the engine holds nothing of it."""

    async def unload(self, handle: Handle) -> None:
        """Return once the engine will never read the folder again."""


def single_selection(request: object) -> Selection | None:
    """The selection in a `LoraRequest`, for an engine that cannot stack."""
    selections = read_request(request)
    if len(selections) > 1:
        raise InvalidArgumentError(
            f"this engine applies one adapter to a request, and {len(selections)} were asked for; "
            "choose one, or merge them and register the result"
        )
    return selections[0] if selections else None


def rejection(engine: str, adapter: str, reason: object, folder: Path) -> ModelMismatchError:
    """The error for a folder that the engine would not load."""
    text = str(reason).replace(str(folder), adapter).replace(folder.name, adapter)
    return ModelMismatchError(f"{engine} cannot load {adapter}: {text:.600}")


class Loader(Generic[Handle]):
    """Concurrent users of one version and strength share one load. Use it on one event loop."""

    def __init__(self, slots: Slots[Handle], agent: LeaseSource, timeout: float | None) -> None:
        self._slots = slots
        self._agent = agent
        self._timeout = timeout
        self._folders = Folders(slots.plan, timeout)
        self._roster: Roster[asyncio.Task[tuple[Handle, Path]]] = Roster(slots.capacity)
        self._unloading: dict[str, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def use(self, selection: Selection) -> AsyncIterator[tuple[Lease, Handle | None]]:
        """A lease, and its adapter in the engine. At strength 0 there is none."""
        deadline = time.monotonic() + (math.inf if self._timeout is None else self._timeout)
        async with AsyncExitStack() as stack:
            try:
                used = await stack.enter_async_context(self._use(selection, self._timeout))
            except UnavailableError:  # As when the agent restarts, which a second try waits for.
                if (left := deadline - time.monotonic()) <= 0:
                    raise
                used = await stack.enter_async_context(self._use(selection, left))
            yield used

    async def close(self) -> None:
        """Unload everything. No `use` may be under way."""
        while self._roster.entries:
            self._start_unload(*self._roster.entries.popitem())
        await asyncio.gather(*self._unloading.values())
        self._folders.close()

    def abandon(self) -> None:
        """Remove the folders of an engine that has stopped."""
        self._folders.close()

    @asynccontextmanager
    async def _use(
        self, selection: Selection, timeout: float | None
    ) -> AsyncIterator[tuple[Lease, Handle | None]]:
        async with self._agent.acquire_async(selection.ref, selection.strength, timeout) as lease:
            if lease.strength == 0:
                yield lease, None
                return
            name = engine_name(lease)
            self._roster.enter(name)
            try:
                yield lease, await self._loaded(name, lease)
            finally:
                self._roster.leave(name)
                for surplus in self._roster.take_surplus():
                    self._start_unload(*surplus)

    async def _loaded(self, name: str, lease: Lease) -> Handle:
        entries = self._roster.entries
        if name in entries and _has_lost_its_folder(entries[name]):
            self._start_unload(name, entries.pop(name))
        if name not in entries:
            entries[name] = asyncio.create_task(self._load(name, lease, self._unloading.get(name)))
        loading = entries[name]
        try:
            if not loading.done():
                await asyncio.wait([loading])
        except asyncio.CancelledError:
            # Others may share the load, and it reads through this lease: hold that to its end.
            await asyncio.wait([loading])
            raise
        finally:
            if loading.done() and loading.exception() and entries.get(name) is loading:
                del entries[name]
        return loading.result()[0]

    async def _load(
        self, name: str, lease: Lease, unloading: asyncio.Task[None] | None
    ) -> tuple[Handle, Path]:
        if unloading:  # It has the same folder.
            await asyncio.wait([unloading])
        folder = await asyncio.to_thread(self._folders.make, name, lease)
        try:
            return await self._slots.load(name, folder, f"{lease.name}:{lease.version}"), folder
        except Exception:
            await asyncio.to_thread(self._folders.remove, folder)
            raise

    def _start_unload(self, name: str, loading: asyncio.Task[tuple[Handle, Path]]) -> None:
        self._unloading[name] = asyncio.create_task(self._unload(name, loading))

    async def _unload(self, name: str, loading: asyncio.Task[tuple[Handle, Path]]) -> None:
        try:
            handle, folder = await loading
            await self._slots.unload(handle)
            await asyncio.to_thread(self._folders.remove, folder)
        except Exception as error:
            log.warning("could not unload the adapter %s: %s", name, error)
        finally:
            if self._unloading.get(name) is asyncio.current_task():
                del self._unloading[name]


def _has_lost_its_folder(loading: asyncio.Task[tuple[Handle, Path]]) -> bool:
    """As when systemd empties /dev/shm at a logout."""
    is_loaded = loading.done() and not loading.exception()
    return is_loaded and not (loading.result()[1] / WEIGHTS_FILE).exists()
