"""Leased `LoRARequest`s, for programs that drive vLLM themselves."""

import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, Self

from lorafleet.acquiring import LeaseSource
from lorafleet.engines.request import LoraRequest
from lorafleet.engines.serving.folders import Folders
from lorafleet.engines.serving.loading import Loader, single_selection
from lorafleet.engines.serving.roster import Roster, engine_name
from lorafleet.engines.serving.tries import Tries
from lorafleet.engines.vllm.slots import VLLM, AsyncSlots, BlockingSlots, LoRARequest
from lorafleet.errors import LorafleetError, PreconditionError
from lorafleet.lease import Lease
from lorafleet.timeouts import DEFAULT_TIMEOUT


class Adapters:
    """Loads adapters into an offline `vllm.LLM`, which keeps the latest `max_cpu_loras` of them.

    Make one for each `LLM`. `timeout` bounds the wait for an adapter's files.
    """

    def __init__(
        self, llm: Any, agent: LeaseSource, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        self._slots = BlockingSlots(VLLM.hook(llm, "llm_engine"))
        self._agent = agent
        self._timeout = timeout
        self._folders = Folders(self._slots.plan)
        self._roster: Roster[LoRARequest] = Roster(self._slots.capacity)
        self._lock = threading.Lock()

    @contextmanager
    def use(self, request: LoraRequest) -> Iterator[LoRARequest | None]:
        """The `lora_request` for a selection, valid in the block. None stands for the base."""
        if (selection := single_selection(request)) is None:
            yield None
            return
        tries = Tries(self._timeout)
        while True:
            with ExitStack() as held:
                loaded = None
                try:
                    lease = held.enter_context(
                        self._agent.acquire(selection.ref, selection.strength, tries.seconds_left)
                    )
                    if lease.strength != 0:
                        loaded = self._enter(lease, held, tries.seconds_left)
                except LorafleetError as error:
                    if (pause := tries.pause_after(error)) is None:
                        raise
                else:
                    yield loaded
                    return
            time.sleep(pause)

    def close(self) -> None:
        """Unload the adapters, and remove their folders."""
        with self._lock:
            entries = self._roster.entries
            self._unload([entries.popitem() for _ in range(len(entries))])
            if not entries:
                self._folders.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _enter(self, lease: Lease, held: ExitStack, timeout: float) -> LoRARequest:
        name, entries = engine_name(lease), self._roster.entries
        adapter = f"{lease.name}:{lease.version}"
        with self._lock:
            is_in_use = self._roster.is_in_use(name)
            self._roster.enter(name)
            held.callback(self._leave, name)
            if name in entries and not self._folders.is_intact(Path(entries[name].lora_path)):
                if is_in_use or self._slots.is_running(entries[name]):
                    raise PreconditionError(
                        f"the files of {adapter} were changed or removed while it was in use; "
                        "ask again once that use has ended"
                    )
                self._unload([(name, entries.pop(name))])
            if name not in entries:
                folder = self._folders.make(name, lease, timeout)
                try:
                    entries[name] = self._slots.load(name, folder, adapter)
                except BaseException:
                    self._folders.remove(folder)
                    raise
            return entries[name]

    def _leave(self, name: str) -> None:
        with self._lock:
            self._roster.leave(name)
            self._unload(self._roster.take_surplus())

    def _unload(self, entries: list[tuple[str, LoRARequest]]) -> None:
        for name, request in entries:
            if self._slots.is_running(request):  # Left in the queue by an interrupted `generate`.
                self._roster.entries[name] = request
            else:
                self._slots.unload(request)
                self._folders.remove(Path(request.lora_path))


class AsyncAdapters:
    """`Adapters` for vLLM's `AsyncLLM`. Use it on the engine's event loop, from many tasks."""

    def __init__(
        self, engine: Any, agent: LeaseSource, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        self._loader = Loader(AsyncSlots(engine), agent, timeout)

    @asynccontextmanager
    async def use(self, request: LoraRequest) -> AsyncIterator[LoRARequest | None]:
        """The `lora_request` for a selection, valid in the block. None stands for the base."""
        if (selection := single_selection(request)) is None:
            yield None
            return
        async with self._loader.use(selection) as (_, lora_request):
            yield lora_request

    async def close(self) -> None:
        """Unload the adapters, and remove their folders. No `use` may be under way."""
        await self._loader.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
