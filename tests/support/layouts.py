"""A PEFT file's layout, read with the standard library alone, for a bare GPU machine."""

import json
import struct
from pathlib import Path

from lorafleet.manifest import Layout, ModuleKind, ModuleSpec, TensorSpec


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
