"""Keeps leased adapters loaded in an engine that is driven by asyncio."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from lorafleet.acquiring import LeaseSource
from lorafleet.engines.request import read_request
from lorafleet.engines.serving.export import Export
from lorafleet.engines.serving.folders import Folders
from lorafleet.engines.serving.roster import Roster, engine_name
from lorafleet.engines.serving.tries import Tries
from lorafleet.errors import InvalidArgumentError, LorafleetError, ModelMismatchError
from lorafleet.lease import Lease, Selection
from lorafleet.manifest import Layout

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
        self._folders = Folders(slots.plan)
        self._roster: Roster[asyncio.Task[tuple[Handle, Path]]] = Roster(slots.capacity)
        self._unloading: dict[str, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def use(self, selection: Selection) -> AsyncIterator[tuple[Lease, Handle | None]]:
        """A lease, and its adapter in the engine. At strength 0 there is none."""
        tries = Tries(self._timeout)
        while True:
            async with AsyncExitStack() as held:
                handle = None
                try:
                    lease = await held.enter_async_context(
                        self._agent.acquire_async(
                            selection.ref, selection.strength, tries.seconds_left
                        )
                    )
                    if lease.strength != 0:
                        self._roster.enter(name := engine_name(lease))
                        held.callback(self._leave, name)
                        handle = await self._loaded(name, lease, tries.seconds_left)
                except LorafleetError as error:
                    if (pause := tries.pause_after(error)) is None:
                        raise
                else:
                    yield lease, handle
                    return
            await asyncio.sleep(pause)

    async def close(self) -> None:
        """Unload everything. No `use` may be under way."""
        while self._roster.entries:
            self._start_unload(*self._roster.entries.popitem())
        await asyncio.gather(*self._unloading.values())
        self._folders.close()

    def abandon(self) -> None:
        """Remove the folders of an engine that has stopped."""
        self._folders.close()

    def _leave(self, name: str) -> None:
        self._roster.leave(name)
        for surplus in self._roster.take_surplus():
            self._start_unload(*surplus)

    async def _loaded(self, name: str, lease: Lease, timeout: float) -> Handle:
        entries = self._roster.entries
        if name in entries and self._is_spoilt(entries[name]):
            self._start_unload(name, entries.pop(name))
        if name not in entries:
            unloading = self._unloading.get(name)
            entries[name] = asyncio.create_task(self._load(name, lease, timeout, unloading))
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

    def _is_spoilt(self, loading: asyncio.Task[tuple[Handle, Path]]) -> bool:
        is_loaded = loading.done() and not loading.exception()
        return is_loaded and not self._folders.is_intact(loading.result()[1])

    async def _load(
        self, name: str, lease: Lease, timeout: float, unloading: asyncio.Task[None] | None
    ) -> tuple[Handle, Path]:
        if unloading:  # It has the same folder.
            await asyncio.wait([unloading])
        # Not in the loop's pool: those that wait for room would fill it, and keep out the
        # very leases that hold that room.
        thread = ThreadPoolExecutor(1, "lorafleet-folder")
        making = thread.submit(self._folders.make, name, lease, timeout)
        thread.shutdown(wait=False)
        folder = await asyncio.wrap_future(making)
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
