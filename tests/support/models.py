"""Tiny random models, and the adapters that the real libraries save for them."""

import copy

import diffusers
import pytest
import torch
import transformers
from packaging.version import Version
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from lorafleet.scan.read import scan
from lorafleet.storage import Storage, parse_location

needs_recent_transformers = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.6"),
    reason="the lowest torch allows only a transformers that builds this model differently",
)

TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


def causal(model_type="llama", **changes):
    config = transformers.AutoConfig.for_model(model_type, **{**TEXT, **changes})
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def t5():
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2
    )
    return transformers.T5ForConditionalGeneration(config)


def llava():
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", **VISION},
        text_config={"model_type": "llama", **TEXT},
    )
    return transformers.LlavaForConditionalGeneration(config)


def qwen2_vl():
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    config = transformers.Qwen2VLConfig(vision_config=vision, text_config=TEXT)
    return transformers.Qwen2VLForConditionalGeneration(config)


def unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
        norm_num_groups=4,
    ).eval()


def pipeline():
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**TEXT)),
        tokenizer=None,
        unet=unet(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def layout_of(folder):
    return scan(Storage(), parse_location(str(folder))).manifest.layout


def peft_adapter(model, folder, targets="all-linear", *, copies=False):
    config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    adapted = get_peft_model(copy.deepcopy(model), config)
    adapted.save_pretrained(folder, save_embedding_layers=copies)
    return layout_of(folder)


def built_adapter(folder, layers, *, peft=False):
    """An adapter with a module for each `name: layer`, and the same values whatever the names."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, layer in layers.items():
        outputs, inputs, *kernel = layer.weight.shape
        a, b = ("lora_down", "lora_up") if name.startswith("lora_") else ("lora_A", "lora_B")
        key = f"base_model.model.{name}" if peft else name
        for role, shape in ((a, (2, inputs, *kernel)), (b, (outputs, 2, *[1] * len(kernel)))):
            tensors[f"{key}.{role}.weight"] = torch.randn(shape, generator=generator) / 10
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    if peft:
        (folder / "adapter_config.json").write_text(
            '{"peft_type": "LORA", "r": 2, "lora_alpha": 2}'
        )
    return layout_of(folder)


def adaptable(model):
    kinds = (torch.nn.Linear, torch.nn.Conv2d)
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}
