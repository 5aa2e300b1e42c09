"""The forward hooks through which a model's layers follow one active selection."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lorafleet.engines.branches import Branch
from lorafleet.errors import PreconditionError
from lorafleet.fit.live import Target
from lorafleet.weights import LoraModule

#: The adapters to apply, in order: each one's modules by name, its names for the layers that it
#: spells otherwise than the model does, and its strength.
Applied = Sequence[tuple[Mapping[str, LoraModule], Mapping[str, str], float]]


class Switch:
    """Each layer looks its adapter up here as it runs, so a change touches no layer."""

    def __init__(self) -> None:
        self.applied: Applied = ()
        self._lock = threading.Lock()
        self._holder: threading.Thread | None = None
        self._handles: list[RemovableHandle] = []

    def wire(self, targets: Iterable[Target]) -> None:
        """Hook each layer that can take an adapter, in place of any earlier hooks."""
        with self.holding(()):
            while self._handles:
                self._handles.pop().remove()
            for target in targets:
                if target.branch and not target.obstacle:
                    hook = _Hook(self, target.name, target.branch)
                    # First in line, so that the user's own hooks see the adapted output.
                    self._handles.append(
                        target.layer.register_forward_hook(hook, prepend=True, with_kwargs=True)
                    )

    def refuse_reentry(self) -> None:
        if self._holder is threading.current_thread():
            raise PreconditionError(
                "this thread is already inside a `use` block for this model, and would wait for "
                "itself; leave that block first, or pass one list to apply several adapters"
            )

    @contextmanager
    def holding(self, applied: Applied) -> Iterator[None]:
        """Wait until the model is free, and keep it at `applied` for the block."""
        self.refuse_reentry()
        with self._lock:
            try:
                self._holder, self.applied = threading.current_thread(), applied
                yield
            finally:
                self._holder, self.applied = None, ()


_switches: WeakKeyDictionary[nn.Module, Switch] = WeakKeyDictionary()


def switch_of(model: nn.Module) -> Switch:
    """The model's only switch. With one each, two runtimes would mix their adapters."""
    return _switches.setdefault(model, Switch())


class _Hook:
    def __init__(self, switch: Switch, name: str, branch: Branch) -> None:
        self._switch, self._name, self._branch = switch, name, branch

    def __call__(
        self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor
    ) -> Tensor:
        total = output
        for modules, renames, strength in self._switch.applied:
            if module := modules.get(renames.get(self._name, self._name)):
                x = args[0] if args else next(iter(kwargs.values()))
                # As in PEFT, a half-precision layer's branches are summed in float32.
                dtype = torch.float64 if output.dtype is torch.float64 else torch.float32
                scale = strength * module.scale
                total = total + self._branch.delta(x, module.a, module.b, scale, dtype)
        return total if total is output or total.dtype is output.dtype else total.to(output.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or pickled model is the base model: it must not follow this one's selections.
        return partial, (_do_nothing,)


def _do_nothing(*call: object) -> None:
    return None
