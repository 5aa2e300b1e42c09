"""Writes a derived weights file from a verified copy."""

from pathlib import Path

import torch

from lorafleet.derived import Blueprint, DerivedTensor
from lorafleet.errors import IntegrityError, UnusableFileError
from lorafleet.refs import quoted
from lorafleet.weights import DTYPES, map_weights
from lorafleet.worker_agent.audience import Audience
from lorafleet.worker_agent.fetching import HostCopy
from lorafleet.worker_agent.host_tier import seal, unwritable


def write_derived(host: HostCopy, blueprint: Blueprint, path: Path, audience: Audience) -> None:
    """One tensor is in memory at a time. The file is sealed only once it is whole."""
    path.unlink(missing_ok=True)  # an engine may have linked an earlier one
    try:
        # A mapping of its own, which no holder of a lease can have written to.
        tensors = map_weights(Path(host.weights_file), host.size, host.layout).tensors
        audience.create_file(path)
        with path.open("wb") as file:
            file.write(blueprint.header)
            for step, dtype, shape in blueprint.parts:
                tensor = _derive(tensors[step.source], step, DTYPES[dtype], shape)
                file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
        if not host.is_intact():
            raise _changed()
        seal(path)
    except FileNotFoundError:
        raise _changed() from None
    except OSError as error:
        raise unwritable(error) from None


def _derive(
    source: torch.Tensor, step: DerivedTensor, dtype: torch.dtype, shape: tuple[int, ...]
) -> torch.Tensor:
    if step.transpose:
        source = source.permute(tuple(reversed(range(source.ndim))))
    derived = torch.zeros(shape, dtype=dtype, device="cpu")
    derived[tuple(map(slice, source.shape))] = source
    if step.factor != 1 and not derived.mul_(step.factor).isfinite().all():
        raise UnusableFileError(
            f"{quoted(step.source)} times its scale of {step.factor:g} is too large for float32"
        )
    return derived


def _changed() -> IntegrityError:
    return IntegrityError("the cached copy was changed during its lease; acquire it again")
