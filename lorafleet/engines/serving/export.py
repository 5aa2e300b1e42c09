"""Decides how a version is written out for an engine: as a PEFT adapter of one rank and scale.

That form is the only one which every engine reads alike. It is built from the layout alone, since
the registered config may hold options that an engine ignores, and lacks an alpha override.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lorafleet.derived import DerivedTensor
from lorafleet.fit.matching import ModuleShape, module_shapes
from lorafleet.manifest import Layout, ModuleKind, ModuleSpec

_PREFIX = "base_model.model."


@dataclass(frozen=True, slots=True)
class Export:
    rank: int
    scale: float
    modules: tuple[str, ...]
    #: The recipe for the weights, whatever the strength. None where the registered file will do.
    derived: Sequence[DerivedTensor] | None

    def config(self, strength: float) -> dict[str, object]:
        """The `adapter_config.json` that applies the weights at a strength."""
        return {
            "peft_type": "LORA",
            "r": self.rank,
            "lora_alpha": strength * self.scale * self.rank,
            # With its parent, as SGLang tells an attention's `gate_proj` from an MLP's by that.
            "target_modules": sorted({".".join(name.split(".")[-2:]) for name in self.modules}),
            "bias": "none",
        }


def plan_export(layout: Layout, blanks: Mapping[ModuleShape, ModuleSpec] | None = None) -> Export:
    """`blanks` are modules to add as zeros, each made from one of the layout that is no larger."""
    rank = layout.rank
    # The commonest, so that the fewest tensors are scaled and thereby widened to float32.
    scales = Counter(module.scale for module in layout.modules if module.scale)
    scale = max(scales, key=scales.__getitem__, default=1.0)
    wanted = [
        (shape, source, source.scale / scale)
        for shape, source in zip(module_shapes(layout), layout.modules, strict=True)
    ]
    wanted += [(shape, source, 0.0) for shape, source in (blanks or {}).items()]

    recipe = []
    for shape, source, factor in wanted:
        a_key, b_key = _keys(shape)
        recipe += [
            DerivedTensor(a_key, source.a_key, 1.0, (rank, shape.a[1]), source.transposed),
            DerivedTensor(b_key, source.b_key, factor, (shape.b[0], rank), source.transposed),
        ]
    registered = (*layout.tensors, *layout.base_copies)
    is_unchanged = set(recipe) == {DerivedTensor(t.key, t.key, 1.0, t.shape) for t in registered}
    names = tuple(shape.name for shape, _, _ in wanted)
    return Export(rank, scale, names, None if is_unchanged else recipe)


def _keys(module: ModuleShape) -> tuple[str, str]:
    stem = _PREFIX + module.name
    if module.kind is ModuleKind.EMBEDDING:
        return f"{stem}.lora_embedding_A", f"{stem}.lora_embedding_B"
    return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"
