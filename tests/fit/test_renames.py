"""Names that a model's loader changes, or that a wrapper adds to, find their layers."""

import pytest
import transformers
from torch import nn

from lorafleet.fit.layers import Architecture, Layer
from lorafleet.fit.ports.names import PortedNames
from tests.support.models import VISION, built_adapter, causal, needs_recent_transformers

Q = "model.layers.0.self_attn.q_proj"


def find(name, layers, model_type="", dialect="peft", denoiser=""):
    model = Architecture(dict.fromkeys(layers, Layer("a layer")), model_type, denoiser)
    return [layer for port in PortedNames(model).find(name, dialect) for layer in port.layers]


@pytest.mark.parametrize(
    ("model_type", "old", "new"),
    [
        ("nemotron_h", "backbone.layers.0.mixer.q_proj", "model.layers.0.mixer.q_proj"),
        ("qwen3_5_text", "model.language_model.layers.0.mlp.up_proj", "model.layers.0.mlp.up_proj"),
        ("exaone", "transformer.h.0.attn.attention.out_proj", "model.layers.0.self_attn.o_proj"),
        ("phimoe", "model.layers.0.block_sparse_moe.gate", "model.layers.0.mlp.router"),
        ("vit", "vit.encoder.layer.0.attention.output.dense", "vit.layers.0.attention.o_proj"),
        ("siglip_vision_model", "vision_model.head.mlp.fc1", "head.mlp.fc1"),
    ],
)
def test_either_side_may_have_the_older_name(model_type, old, new):
    assert find(old, [new], model_type) == [new]
    assert find(new, [old], model_type) == [old]
    assert find(old, [new], "llama") == []


def test_names_that_a_loader_shifts_along_are_shifted_once():
    old = [f"vision_tower.encoder.blocks.0.mlp.fc{n}" for n in (0, 1)]
    new = [f"model.vision_tower.layers.0.mlp.fc{n}" for n in (1, 2)]
    assert [find(name, new, "kimi_k25") for name in old] == [[name] for name in new]
    assert [find(name, old, "kimi_k25") for name in new] == [[name] for name in old]


@pytest.mark.parametrize(
    "wrapped",
    [
        f"_orig_mod.{Q}",
        f"module._orig_mod.base_model.model.{Q}",
        f"base_model.model.{Q}",
        f"model.base_model.model.{Q}",
        f"pretrained_model.base_model.model.{Q}",
        "_fsdp_wrapped_module.model.layers.0._fsdp_wrapped_module.self_attn.q_proj",
        "model.layers.0._checkpoint_wrapped_module.self_attn.q_proj",
    ],
)
def test_a_wrapper_may_be_on_either_side(wrapped):
    assert find(wrapped, [Q]) == [Q]
    assert find(Q, [wrapped]) == [wrapped]


@pytest.mark.parametrize(
    ("dialect", "name"),
    [
        ("diffusers", "transformer.base_model.model.blocks.0.to_q"),
        ("diffusers", "transformer.module.blocks.0.to_q"),
        ("comfyui", "diffusion_model.blocks.0._orig_mod.to_q"),
        ("kohya", "lora_unet__orig_mod_blocks_0_to_q"),
    ],
)
def test_a_wrapper_may_be_inside_a_pipelines_component(dialect, name):
    layer = "transformer.blocks.0.to_q"
    assert find(name, [layer], dialect=dialect, denoiser="transformer.") == [layer]


def test_a_layer_that_is_really_called_module_keeps_its_name():
    assert find("module.proj", ["module.proj", "proj"]) == ["module.proj"]


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(
            lambda: causal("nemotron_h", layers_block_type=["attention", "mlp"], head_dim=8),
            marks=needs_recent_transformers,
        ),
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
    ],
    ids=["nemotron", "vit"],
)
def test_adapter_fits_the_checkpoint_that_its_model_saves_under_other_names(
    build, open_base, tmp_path
):
    model = build()
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    open_base(model).check(built_adapter(tmp_path / "adapter", layers, peft=True))
