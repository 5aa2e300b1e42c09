"""What a LoRA module adds to a layer's output, computed as PEFT computes it.

The tensors belong to the cache, so nothing here writes to them or keeps a copy of them.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from lorafleet.fit.layers import Geometry, Shape
from lorafleet.manifest import ModuleKind

#: A number, or a tensor of one.
Scale = float | Tensor

_DYNAMIC_LINEAR = "torch.ao.nn.quantized.dynamic.modules.linear"


class Branch(ABC):
    """The side branch of one layer. It holds the layer's geometry, but not the layer."""

    kind: ClassVar[ModuleKind]
    geometry: Geometry
    #: Why the layer cannot be adapted exactly, if it cannot.
    obstacle: str | None = None
    #: How many axes an input has at least, without a batch's.
    row_axes: int = 0

    @abstractmethod
    def delta(self, x: Tensor, a: Tensor, b: Tensor, scale: Scale, dtype: torch.dtype) -> Tensor:
        """The change to the layer's output for the input `x`, computed in `dtype`."""


class LinearBranch(Branch):
    kind = ModuleKind.LINEAR
    row_axes = 1

    def __init__(self, inputs: int, outputs: int) -> None:
        self.geometry = Geometry(inputs, outputs)

    def delta(self, x: Tensor, a: Tensor, b: Tensor, scale: Scale, dtype: torch.dtype) -> Tensor:
        device = x.device
        low = functional.linear(_cast(x, device, dtype), _cast(a, device, dtype))
        return functional.linear(low, _cast(b, device, dtype)).mul_(scale)


class ConvBranch(Branch):
    """A convolves as the layer does, down to `rank` channels. B is pointwise."""

    kind = ModuleKind.CONV

    def __init__(self, layer: nn.Conv1d | nn.Conv2d | nn.Conv3d) -> None:
        self.geometry = Geometry(
            layer.in_channels, layer.out_channels, layer.kernel_size, layer.groups
        )
        self.row_axes = 1 + len(layer.kernel_size)
        self._stride, self._dilation = layer.stride, layer.dilation
        self._padding, self._padding_mode = layer.padding, layer.padding_mode
        self._edges = layer._reversed_padding_repeated_twice
        plain, self._convolve = {
            1: (nn.Conv1d, functional.conv1d),
            2: (nn.Conv2d, functional.conv2d),
            3: (nn.Conv3d, functional.conv3d),
        }[len(layer.kernel_size)]
        if type(layer).forward is not plain.forward:
            self.obstacle = "has a forward method of its own, which a side branch cannot follow"

    def delta(self, x: Tensor, a: Tensor, b: Tensor, scale: Scale, dtype: torch.dtype) -> Tensor:
        x, a, b = (_cast(tensor, x.device, dtype) for tensor in (x, a, b))
        padding: str | Shape | int = self._padding
        if self._padding_mode != "zeros":
            x, padding = functional.pad(x, self._edges, self._padding_mode), 0
        low = self._convolve(x, a, None, self._stride, padding, self._dilation)
        return self._convolve(low, b, groups=self.geometry.groups).mul_(scale)


class EmbeddingBranch(Branch):
    kind = ModuleKind.EMBEDDING

    def __init__(self, layer: nn.Embedding) -> None:
        self.geometry = Geometry(layer.num_embeddings, layer.embedding_dim)
        # Gemma's and BART's embeddings multiply their output by this.
        factor: float | Tensor | None = getattr(layer, "embed_scale", None)
        if isinstance(factor, float | int):
            factor = torch.tensor(factor, dtype=layer.weight.dtype, device="cpu")
        self._factor = factor
        if layer.max_norm is not None:
            self.obstacle = "has a max_norm, which rewrites the rows that it looks up"
        elif type(layer).forward is not nn.Embedding.forward and factor is None:
            self.obstacle = "has a forward method of its own, which a side branch cannot follow"

    def delta(self, x: Tensor, a: Tensor, b: Tensor, scale: Scale, dtype: torch.dtype) -> Tensor:
        # Rows first: A is as long as the vocabulary, too much to convert for each call.
        rows = _cast(functional.embedding(x.to(a.device), a.T), x.device, dtype)
        delta = functional.linear(rows, _cast(b, x.device, dtype)).mul_(scale)
        return delta if self._factor is None else delta.mul_(self._factor.to(delta))


def branch_for(layer: nn.Module) -> Branch | None:
    """The layer's side branch, or None for a kind of layer that takes no adapter."""
    if isinstance(layer, nn.Linear):
        return LinearBranch(layer.in_features, layer.out_features)
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return ConvBranch(layer)
    if isinstance(layer, nn.Embedding):
        return EmbeddingBranch(layer)
    # GPT-2's linear layer, known by name so that transformers need not be installed.
    if type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"):
        inputs, outputs = layer.get_parameter("weight").shape
        return LinearBranch(inputs, outputs)
    # PEFT's wrapper, whose own adapter then counts as part of the base model.
    if hasattr(layer, "lora_A") and (wrapped := layer._modules.get("base_layer")) is not None:
        return branch_for(wrapped)
    return _quantized_branch(layer)


def _quantized_branch(layer: nn.Module) -> Branch | None:
    """For a linear layer that is no `nn.Linear`, as its weight is packed. Only its sizes matter."""
    inputs = getattr(layer, "in_features", getattr(layer, "infeatures", None))
    outputs = getattr(layer, "out_features", getattr(layer, "outfeatures", None))
    kind = type(layer)
    if "Linear" not in kind.__name__ or not isinstance(inputs, int) or not isinstance(outputs, int):
        return None
    if any(isinstance(inner, nn.Linear) for inner in layer.modules()):
        return None  # a wrapper, which may do anything with that layer's output
    branch = LinearBranch(inputs, outputs)
    if kind.__module__.startswith("torch.ao.") and kind.__module__ != _DYNAMIC_LINEAR:
        branch.obstacle = "has a quantized or activated output, to which a side branch cannot add"
    return branch


def _cast(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    # Asking first is several times cheaper than a `to` that has nothing to do.
    if tensor.dtype is dtype and tensor.device == device:
        return tensor
    return tensor.to(device, dtype)
