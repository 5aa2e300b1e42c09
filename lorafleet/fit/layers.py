"""A model's layers as an adapter sees them, whether the model is live or a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lorafleet.manifest import ModuleKind

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Geometry:
    """A layer's sizes. An embedding's inputs are its tokens."""

    inputs: int
    outputs: int
    kernel: Shape = ()
    groups: int = 1

    def shapes(self, rank: int) -> tuple[Shape, Shape]:
        """The shapes of an A and a B that fit the layer."""
        b_inputs = -(-rank // self.groups)
        return (
            (b_inputs * self.groups, self.inputs, *self.kernel),
            (self.outputs, b_inputs, *(1 for _ in self.kernel)),
        )


@dataclass(frozen=True, slots=True)
class Layer:
    #: What the layer is, for a message.
    description: str
    #: The kinds of module that it takes. The geometry is None where quantisation hides it.
    takes: Mapping[ModuleKind, Geometry | None] = field(default_factory=dict)
    #: Why it cannot be adapted exactly whatever the shapes, if that is so.
    obstacle: str | None = None


@dataclass(frozen=True, slots=True)
class Architecture:
    layers: Mapping[str, Layer]
    #: transformers' `model_type`, if it is known.
    model_type: str = ""
    #: In a pipeline, how the names of the UNet's or the transformer's layers start.
    denoiser: str = ""
    #: Further names under which a loaded model can have a checkpoint's layers.
    aliases: Mapping[str, str] = field(default_factory=dict)


def denoiser_of(layers: Mapping[str, Layer]) -> str:
    """The prefix of the component that a pipeline's adapters mean when they name none."""
    prefixes = ("unet.", "transformer.")
    return next((p for p in prefixes if any(name.startswith(p) for name in layers)), "")
