"""A torch model or a diffusers pipeline in this process, as a base for adapters."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from lorafleet.engines.branches import Branch, branch_for
from lorafleet.errors import InvalidArgumentError
from lorafleet.fit.copies import NOT_IN_BASE, OTHER_VALUES, Copy, other_shape
from lorafleet.fit.layers import Architecture, Layer, Parameters, denoiser_of
from lorafleet.fit.values import BLOCK_ELEMENTS, Block, same_values

# These hand their layers' weights to one fused kernel, so a side branch would never run.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True, slots=True)
class Target:
    """A module of the model, as an adapter would find it."""

    name: str
    layer: nn.Module
    branch: Branch | None
    #: Why the layer cannot be adapted exactly although it has a branch, if that is so.
    obstacle: str | None


class LiveModel:
    """The layers that a model has now. Their weights are read when a copy is compared."""

    def __init__(self, model: object, vocab_size: int | None = None) -> None:
        """Rows of the embedding and the head beyond `vocab_size` are padding."""
        self._vocab_size = vocab_size
        model = _uncompiled(model)
        is_pipeline = not isinstance(model, nn.Module)
        self.name = _name_of(model)
        self.targets = _find_targets(model if isinstance(model, nn.Module) else _components(model))
        layers = {name: _layer(target) for name, target in self.targets.items()}
        self.architecture = Architecture(
            layers,
            model_type=str(getattr(getattr(model, "config", None), "model_type", "")),
            denoiser=denoiser_of(layers) if is_pipeline else "",
        )

    def compare(self, layer: str, parameter: str, copy: Copy) -> str | None:
        tensor = getattr(self.targets[layer].layer, parameter, None)
        if not isinstance(tensor, torch.Tensor):
            return NOT_IN_BASE
        # Quantisers and sharding put tensors of their own classes here, with other contents.
        if type(tensor) not in (nn.Parameter, torch.Tensor) or tensor.dtype not in _FLOATS:
            return None
        tensor = tensor[: self._vocab_size]
        if difference := other_shape(copy, tuple(tensor.shape)):
            return difference
        return (
            None if tensor.is_meta or same_values(copy.blocks(), _blocks(tensor)) else OTHER_VALUES
        )


def _uncompiled(model: object) -> object:
    return getattr(model, "_orig_mod", model)


def _components(pipeline: object) -> nn.Module:
    components = getattr(pipeline, "components", None)
    if not isinstance(components, Mapping):
        raise InvalidArgumentError(
            "a base model is an id, a path, a URI, a torch module or a diffusers pipeline; "
            f"got a {type(pipeline).__name__}"
        )
    parts = {name: _uncompiled(part) for name, part in components.items()}
    return nn.ModuleDict({name: p for name, p in parts.items() if isinstance(p, nn.Module)})


def _name_of(model: object) -> str:
    # A diffusers model has it only in its config.
    in_config = getattr(getattr(model, "config", None), "_name_or_path", None)
    return str(in_config or getattr(model, "name_or_path", None) or "")


def _find_targets(model: nn.Module) -> dict[str, Target]:
    modules = dict(model.named_modules())
    mounts = Counter(child for parent in modules.values() for child in parent._modules.values())
    targets = {}
    for name, layer in modules.items():
        parent = modules[name.rpartition(".")[0]]
        branch = branch_for(layer)
        obstacle = branch.obstacle if branch else None
        if isinstance(parent, _FUSED):
            obstacle = f"is part of a {type(parent).__name__}, which reads its weight directly"
        elif mounts[layer] > 1:
            obstacle = "serves under several names, and cannot be adapted under one alone"
        targets[name] = Target(name, layer, branch, obstacle)
    return targets


def _layer(target: Target) -> Layer:
    description = type(target.layer).__name__
    if target.branch is None:
        return Layer(description, parameters=_parameters(target.layer))
    return Layer(description, {target.branch.kind: target.branch.geometry}, target.obstacle)


def _parameters(module: nn.Module) -> Parameters | None:
    own = module.named_parameters(recurse=False)
    shapes = {name: tuple(p.shape) for name, p in own if not nn.parameter.is_lazy(p) and p.ndim > 1}
    if not shapes:
        return None
    # transformers' experts carry these two flags.
    transposed = bool(getattr(module, "is_transposed", False))
    return Parameters(shapes, transposed, not getattr(module, "is_concatenated", True))


def _blocks(tensor: torch.Tensor) -> Iterator[Block]:
    flat = tensor.detach().reshape(-1)
    for start in range(0, len(flat), BLOCK_ELEMENTS):
        yield flat[start : start + BLOCK_ELEMENTS].cpu().float().numpy()
