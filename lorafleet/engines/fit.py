"""Checks that every module of an adapter has a layer of the model that it fits."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches

from torch import nn

from lorafleet.engines.branches import Branch, branch_for
from lorafleet.errors import ModelMismatchError
from lorafleet.lease import Lease
from lorafleet.refs import quoted
from lorafleet.weights import LoraModule

# These hand their layers' weights to one fused kernel, so a side branch would never run.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


@dataclass(frozen=True, slots=True)
class Target:
    """A module of the model, as an adapter would find it."""

    name: str
    layer: nn.Module
    branch: Branch | None
    #: Why the layer cannot be adapted exactly although it has a branch, if that is so.
    obstacle: str | None


def find_targets(model: nn.Module) -> dict[str, Target]:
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


def check_fit(lease: Lease, model: nn.Module, targets: Mapping[str, Target]) -> None:
    """Raise `ModelMismatchError` unless all of the lease's modules can be applied exactly."""
    live = dict(model.named_modules())
    faults = {
        name: fault
        for name, module in lease.modules.items()
        if (fault := _fault(module, targets.get(name), live.get(name)))
    }
    if not faults:
        return
    name, fault = next(iter(faults.items()))
    if name not in live:
        adaptable = [target.name for target in targets.values() if target.branch]
        fault += "".join(f" (the nearest is {n!r})" for n in get_close_matches(name, adaptable, 1))
    raise ModelMismatchError(
        f"{lease.name}:{lease.version} does not fit this {type(model).__name__} in {len(faults)} "
        f"of its {len(lease.modules)} modules: {quoted(name)} {fault}. Nothing was applied; "
        "check that the adapter was trained on this model"
    )


def _fault(module: LoraModule, target: Target | None, layer: nn.Module | None) -> str | None:
    if layer is None:
        return "is not in the model"
    if target is None or target.layer is not layer:
        return "was put into the model after the LoraRuntime was made, so it needs a new runtime"
    if target.branch is None or target.branch.kind != module.kind:
        return (
            f"is made for a layer of kind {module.kind}, but the model has {type(layer).__name__}"
        )
    if target.obstacle:
        return target.obstacle
    a, b = target.branch.shapes(rank=len(module.a))
    if (module.a.shape, module.b.shape) != (a, b):
        return (
            f"has A {list(module.a.shape)} and B {list(module.b.shape)}, "
            f"but the layer takes {list(a)} and {list(b)}"
        )
    return None
