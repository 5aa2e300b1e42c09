"""Recipes for files that are derived from a version's weights, for engines that misread those."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lorafleet.errors import InvalidArgumentError
from lorafleet.manifest import DTYPE_SIZES, Layout, TensorSpec
from lorafleet.refs import quoted

_HEADER_ALIGNMENT = 8


class DerivedTensor(NamedTuple):
    """One tensor of a derived file: `source`, transposed, times `factor`, padded to `shape`."""

    key: str
    #: The key of one of the version's tensors.
    source: str
    #: Any but 1 makes the tensor float32, so that scaling does not round it to 16 bits.
    factor: float = 1.0
    #: Reached by appending zeros along each axis. None keeps the shape.
    shape: tuple[int, ...] | None = None
    transpose: bool = False


@dataclass(frozen=True, slots=True)
class Blueprint:
    """A safetensors file that is yet to be written."""

    #: Equal for equal recipes.
    id: str
    #: All that comes before the tensors.
    header: bytes
    #: In the order of the file, each with its dtype and shape there.
    parts: tuple[tuple[DerivedTensor, str, tuple[int, ...]], ...]
    size_bytes: int


def blueprint(layout: Layout, recipe: Sequence[DerivedTensor]) -> Blueprint:
    sources = {spec.key: spec for spec in layout.tensors}
    keys = {tensor.key for tensor in recipe} - {"__metadata__"}
    if not recipe or len(keys) != len(recipe):
        raise InvalidArgumentError("a derived file needs tensors, each under a key of its own")
    parts = [(tensor, *_dtype_and_shape(tensor, sources.get(tensor.source))) for tensor in recipe]
    parts.sort(key=lambda part: (-DTYPE_SIZES[part[1]], part[0].key))  # keeps each one aligned

    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor, dtype, shape in parts:
        start, end = end, end + math.prod(shape) * DTYPE_SIZES[dtype]
        table[tensor.key] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _HEADER_ALIGNMENT)
    header = len(text).to_bytes(8, "little") + text
    steps = [(tensor.source, float(tensor.factor), tensor.transpose) for tensor, _, _ in parts]
    name = hashlib.sha256(header + json.dumps(steps).encode()).hexdigest()
    return Blueprint(name, header, tuple(parts), len(header) + end)


def _dtype_and_shape(
    tensor: DerivedTensor, source: TensorSpec | None
) -> tuple[str, tuple[int, ...]]:
    if source is None:
        raise InvalidArgumentError(f"the adapter has no tensor {quoted(tensor.source)} to derive")
    if not math.isfinite(tensor.factor):
        raise InvalidArgumentError(f"the factor of {quoted(tensor.key)} is not a finite number")
    given = source.shape[::-1] if tensor.transpose else source.shape
    shape = given if tensor.shape is None else tuple(tensor.shape)
    if len(shape) != len(given) or any(new < old for new, old in zip(shape, given, strict=True)):
        raise InvalidArgumentError(
            f"{quoted(tensor.source)} has the shape {list(given)}, "
            f"which padding cannot make {list(shape)}"
        )
    return source.dtype if tensor.factor == 1 or source.dtype == "F64" else "F32", shape
