"""The device tier's memory. The CPU and a GPU differ only in how bytes get there."""

import logging
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch

from lorafleet.errors import InvalidArgumentError, NoRoomError, PreconditionError
from lorafleet.manifest import Layout
from lorafleet.packing import is_aligned, pack
from lorafleet.refs import quoted
from lorafleet.sizes import format_size
from lorafleet.weights import Weights, copy_packed, map_file, map_weights

log = logging.getLogger(__name__)

_REGISTER_PORTABLE = 1
_NO_MEMORY = re.compile("out of memory|allocate memory")


class Staged(Protocol):
    """A file of the host tier, made ready to be promoted any number of times."""

    def promote(self, path: str) -> Weights:
        """Put it on the device. It has been verified by now, and has moved to `path`."""

    def close(self) -> None: ...


class Device(Protocol):
    name: str
    #: Whether promotion takes new memory, so that what it evicts must be freed first.
    copies: bool

    def stage(self, path: Path, size: int, layout: Layout, *, is_filled: bool) -> Staged:
        """Do what can be done without the file's bytes, which may still be arriving."""


def open_device(name: str) -> Device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return CpuDevice()
    match = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)
    if not match:
        raise InvalidArgumentError(f"{quoted(name)} is not a device; use auto, cpu or cuda:N")
    count = torch.cuda.device_count()
    if int(match[1] or 0) >= count:
        raise PreconditionError(
            f"there is no {name}: torch {torch.__version__} sees {count} GPUs; "
            "choose another device, or cpu"
        )
    return CudaDevice(int(match[1]) if match[1] else torch.cuda.current_device())


@contextmanager
def _allocating(size: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Only torch's GPU allocator has a class for it; the driver and the CPU have words.
        if not (isinstance(error, torch.cuda.OutOfMemoryError) or _NO_MEMORY.search(str(error))):
            raise
        raise NoRoomError(
            f"the device is out of memory: it has no {format_size(size)} free, although the budget "
            "has; lower --device-memory, or the engine's share of the device"
        ) from None


class CpuDevice:
    name = "cpu"
    copies = False

    def stage(self, path: Path, size: int, layout: Layout, *, is_filled: bool) -> Staged:
        return _MappableFile(path, size, layout)


class _MappableFile:
    def __init__(self, path: Path, size: int, layout: Layout) -> None:
        self._size = size
        self._layout = layout
        # A mapping shows what is written to its file later; a copy would not.
        self._mapped = self._map(path) if is_aligned(layout.tensors) else None

    def promote(self, path: str) -> Weights:
        mapped, self._mapped = self._mapped, None
        return mapped or self._map(Path(path))

    def close(self) -> None:
        self._mapped = None

    def _map(self, path: Path) -> Weights:
        with _allocating(self._size):
            return map_weights(path, self._size, self._layout)


class CudaDevice:
    copies = True

    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"
        # A side stream, so that a promotion never waits behind the engine's kernels.
        self._stream = torch.cuda.Stream(index)  # type: ignore[no-untyped-call]

    def stage(self, path: Path, size: int, layout: Layout, *, is_filled: bool) -> Staged:
        return _PageLockedFile(path, size, layout, self._stream, is_filled)


class CudaWeights(Weights):
    """Weights that may still be on their way to the GPU."""

    def __init__(
        self, block: torch.Tensor, offsets: dict[str, int], layout: Layout, copied: torch.cuda.Event
    ) -> None:
        super().__init__(block, offsets, layout)
        self.copied = copied

    def begin_use(self) -> None:
        stream = torch.cuda.current_stream(self.block.device)
        stream.wait_event(self.copied)
        # After the block is freed, torch reuses it only once this stream has caught up.
        self.block.record_stream(stream)

    def end_use(self) -> None:
        self.block.record_stream(torch.cuda.current_stream(self.block.device))


class _PageLockedFile:
    """The GPU reads page-locked memory by itself, at the full speed of the bus."""

    def __init__(
        self, path: Path, size: int, layout: Layout, stream: torch.cuda.Stream, is_filled: bool
    ) -> None:
        self._layout = layout
        self._packing = pack(layout.tensors)
        self._stream = stream
        self._file = map_file(path, size, shared=True)
        if is_filled:
            # Map the pages by reading them. The driver would fault them in as writes, which would
            # change the modification time by which our peers know that the file is unwritten.
            self._file[:: mmap.PAGESIZE].max()
        self._runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        with torch.cuda.device(stream.device):
            code = self._runtime.cudaHostRegister(self._file.data_ptr(), size, _REGISTER_PORTABLE)
        self._is_locked = int(code) == 0
        if not self._is_locked:
            log.warning(
                "cannot page-lock %s (%s): copies will be slower; is it a tmpfs?", path, code
            )

    def promote(self, path: str) -> Weights:
        copied = torch.cuda.Event()  # type: ignore[no-untyped-call]
        # Without the device, leaving the stream would open a context on the thread's GPU 0.
        with (
            _allocating(self._packing.size_bytes),
            torch.cuda.device(self._stream.device),
            torch.cuda.stream(self._stream),
        ):
            block = copy_packed(self._file, self._packing, self._stream.device)
        copied.record(self._stream)
        return CudaWeights(block, self._packing.offsets, self._layout, copied)

    def close(self) -> None:
        self._stream.synchronize()  # a copy may still be reading the pages
        if self._is_locked:
            self._is_locked = False
            with torch.cuda.device(self._stream.device):
                self._runtime.cudaHostUnregister(self._file.data_ptr())
