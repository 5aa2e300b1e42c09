"""Weights files and their layouts for a bare GPU machine, which may lack even NumPy."""

import ctypes
import json
import struct
from pathlib import Path

import torch

from lorafleet.manifest import Layout, ModuleKind, ModuleSpec, TensorSpec

_DTYPES = {torch.int64: "I64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> Path:
    """Write a safetensors file, with the widest dtypes first, as the library does."""
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0]))
    entries, end = {}, 0
    for key, tensor in ordered:
        start, end = end, end + tensor.nbytes
        dtype = _DTYPES[tensor.dtype]
        entries[key] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for _, tensor in ordered:
            file.write(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
    return path


def layout_of(weights: Path) -> Layout:
    with weights.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = []
    for key, entry in header.items():
        start, end = entry["data_offsets"]
        offset = 8 + length + start
        tensors.append(TensorSpec(key, entry["dtype"], tuple(entry["shape"]), offset, end - start))
    modules = [
        ModuleSpec(a.key, ModuleKind.LINEAR, a.key, a.key.replace("_A.", "_B."), a.shape[0], 1.0)
        for a in tensors
        if ".lora_A." in a.key
    ]
    return Layout("peft", tuple(tensors), tuple(modules))
