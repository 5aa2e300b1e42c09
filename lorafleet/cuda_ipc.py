"""Mapping one process's GPU memory into another.

torch's own sharing counts references in a way that leaks the memory when a client is killed, and
it switches `record_stream` off for the shared tensor. So this asks the driver directly, and the
sidecar keeps a block alive for as long as a client's connection says that it is mapped.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue

import torch

from lorafleet.errors import PreconditionError

_LAZY_ENABLE_PEER_ACCESS = 1


@dataclass(frozen=True, slots=True)
class SharedBlock:
    device_uuid: str
    #: Of the whole allocation, of which the block is a part.
    handle: bytes
    offset: int
    size_bytes: int


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class _Mapping:
    """torch keeps this alive for as long as any tensor views its memory."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def share(block: torch.Tensor) -> SharedBlock:
    base, size, handle = ctypes.c_uint64(), ctypes.c_size_t(), _Handle()
    with _context(block.device.index):
        address = ctypes.c_uint64(block.data_ptr())
        _call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), address)
        _call("cuIpcGetMemHandle", ctypes.byref(handle), base)
    offset = block.data_ptr() - base.value
    return SharedBlock(_uuid(block.device.index), bytes(handle), offset, len(block))


def map_shared(shared: SharedBlock, on_unmapped: Callable[[], None]) -> torch.Tensor:
    """The block as a tensor of bytes. It is unmapped when its last view is gone."""
    indices = (i for i in range(torch.cuda.device_count()) if _uuid(i) == shared.device_uuid)
    index = next(indices, None)
    if index is None:
        raise PreconditionError(
            f"this process cannot see the agent's GPU ({shared.device_uuid}); "
            "check CUDA_VISIBLE_DEVICES, or connect without device_tensors"
        )
    base, handle = ctypes.c_uint64(), _Handle.from_buffer_copy(shared.handle)
    with _context(index):
        _call("cuIpcOpenMemHandle_v2", ctypes.byref(base), handle, _LAZY_ENABLE_PEER_ACCESS)
    mapping = _Mapping(base.value + shared.offset, shared.size_bytes)
    unmap = partial(_unmap, index, base, on_unmapped)
    weakref.finalize(mapping, _unmappings().put, unmap).atexit = False
    with torch.inference_mode(False):
        return torch.as_tensor(mapping, device=torch.device("cuda", index))


@cache
def _unmappings() -> SimpleQueue[Callable[[], None]]:
    """Unmapping waits for the GPU, so it gets a thread of its own."""
    queue: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def work() -> None:
        while True:
            with suppress(PreconditionError):  # the context is lost, and the mapping with it
                queue.get()()

    threading.Thread(target=work, name="lorafleet-unmap", daemon=True).start()
    return queue


def _unmap(index: int, base: ctypes.c_uint64, on_unmapped: Callable[[], None]) -> None:
    with _context(index):
        _call("cuCtxSynchronize")  # a queued kernel may still read it
        _call("cuIpcCloseMemHandle", base)
    on_unmapped()


@contextmanager
def _context(index: int) -> Iterator[None]:
    """Make torch's context for a device the current one on this thread."""
    device = ctypes.c_int()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuCtxPushCurrent_v2", _primary_context(device.value))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@cache
def _primary_context(device: int) -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@cache
def _driver() -> ctypes.CDLL:
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if code := getattr(_driver(), function)(*arguments):
        raise PreconditionError(
            f"GPU memory cannot be shared: {function} gave CUDA error {code}. Agent and client "
            "must be two processes with the same IPC and PID namespaces, and the agent must run "
            "without expandable_segments; or connect without device_tensors"
        )


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
