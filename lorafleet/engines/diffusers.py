"""What a runtime must know of diffusers, which it never imports."""

from collections.abc import Mapping

from torch import nn

#: The layers that an attention stops calling once its projections are fused.
FUSED_AWAY = ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj")


def is_pipeline(model: object) -> bool:
    return isinstance(getattr(model, "components", None), Mapping)


def models_of(pipeline: object) -> dict[str, nn.Module]:
    """The pipeline's components that have layers. One with two names is given by the first."""
    components: Mapping[str, object] = getattr(pipeline, "components", {})
    models = {name: part for name, part in components.items() if isinstance(part, nn.Module)}
    return dict(nn.ModuleDict(models).named_children())


def can_fuse(layer: nn.Module) -> bool:
    return hasattr(layer, "fused_projections")
