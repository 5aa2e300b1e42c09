"""Leased `LoRARequest`s, for programs that drive vLLM themselves."""

import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, Self

from lorafleet.acquiring import DEFAULT_TIMEOUT, LeaseSource
from lorafleet.engines.request import LoraRequest
from lorafleet.engines.serving.folders import Folders
from lorafleet.engines.serving.loading import Loader, single_selection
from lorafleet.engines.serving.roster import Roster, engine_name
from lorafleet.engines.vllm.slots import VLLM, AsyncSlots, BlockingSlots, LoRARequest
from lorafleet.lease import Lease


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
        self._folders = Folders(self._slots.plan, timeout)
        self._roster: Roster[LoRARequest] = Roster(self._slots.capacity)
        self._lock = threading.Lock()

    @contextmanager
    def use(self, request: LoraRequest) -> Iterator[LoRARequest | None]:
        """The `lora_request` for a selection, valid in the block. None stands for the base."""
        if (selection := single_selection(request)) is None:
            yield None
            return
        with self._agent.acquire(selection.ref, selection.strength, self._timeout) as lease:
            if lease.strength == 0:
                yield None
                return
            name = engine_name(lease)
            try:
                with self._lock:
                    self._roster.enter(name)
                    loaded = self._loaded(name, lease)
                yield loaded
            finally:
                with self._lock:
                    self._roster.leave(name)
                    self._unload(self._roster.take_surplus())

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

    def _loaded(self, name: str, lease: Lease) -> LoRARequest:
        entries = self._roster.entries
        if name not in entries:
            folder = self._folders.make(name, lease)
            try:
                entries[name] = self._slots.load(name, folder, f"{lease.name}:{lease.version}")
            except BaseException:
                self._folders.remove(folder)
                raise
        return entries[name]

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
