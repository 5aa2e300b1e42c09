"""One request's hold on resident versions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self, overload

from lorafleet.errors import PreconditionError

if TYPE_CHECKING:
    import torch

    from lorafleet.manifest import Layout
    from lorafleet.weights import LoraModule, Weights


@dataclass(frozen=True, slots=True)
class Selection:
    """A ref and a strength. A strength of None stands for the adapter's default."""

    ref: str
    strength: float | None = None


class Lease:
    """A verified version that stays resident until the lease is released."""

    def __init__(
        self,
        name: str,
        version: int,
        digest: str,
        strength: float,
        path: Path,
        weights: Callable[[], Weights],
        release: Callable[[], None],
    ) -> None:
        self.name = name
        self.version = version
        self.digest = digest
        self.strength = strength
        #: A local folder with the verified files, valid while the lease is held.
        self.path = path
        self._get_weights: Callable[[], Weights] | None = weights
        self._release = release

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Each key of the file, with its tensor on the device. Read them; never write to them."""
        return dict(self._weights.tensors)

    @cached_property
    def modules(self) -> dict[str, LoraModule]:
        """Each adapted module by name, with its A and B matrices and its scale."""
        return dict(self._weights.modules)

    @property
    def layout(self) -> Layout:
        """The file's dialect, and where each of its tensors lies."""
        return self._weights.layout

    @cached_property
    def _weights(self) -> Weights:
        if self._get_weights is None:
            raise PreconditionError(
                f"the lease on {self.name}:{self.version} was released; acquire it again"
            )
        weights = self._get_weights()
        weights.begin_use()
        return weights

    def release(self) -> None:
        """End the lease. A second call does nothing."""
        if self._get_weights is None:
            return
        self._get_weights = None
        # A released lease that is still referenced must not keep device memory alive.
        cached = self.__dict__
        cached.pop("tensors", None)
        cached.pop("modules", None)
        try:
            if weights := cached.pop("_weights", None):
                weights.end_use()
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Lease {self.name}:{self.version} at strength {self.strength}>"


class LeaseStack(Sequence[Lease]):
    """Leases that were granted together, in the order in which they were asked for."""

    def __init__(self, leases: Sequence[Lease]) -> None:
        self._leases = leases

    @overload
    def __getitem__(self, index: int) -> Lease: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Lease]: ...
    def __getitem__(self, index: int | slice) -> Lease | Sequence[Lease]:
        return self._leases[index]

    def __len__(self) -> int:
        return len(self._leases)

    def release(self) -> None:
        for lease in self._leases:
            lease.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()
