"""A real Stable Diffusion pipeline of tiny random models, and adapters for it."""

import copy
import string
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

WEIGHTS = "pytorch_lora_weights.safetensors"

_TARGETS = {
    "unet": ["to_q", "to_k", "to_v", "to_out.0", "proj_in", "conv1"],
    "text_encoder": ["q_proj", "k_proj", "v_proj", "out_proj", "fc1"],
}


def tiny_pipeline() -> StableDiffusionPipeline:
    """The same weights every time."""
    torch.manual_seed(0)
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    words = ["<|startoftext|>", "<|endoftext|>", *letters]
    text = CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=16,
        bos_token_id=0,
        eos_token_id=1,
    )
    unet = UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    vocabulary = {word: number for number, word in enumerate(words)}
    pipeline = StableDiffusionPipeline(
        vae=AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval(),
        text_encoder=CLIPTextModel(text).eval(),
        tokenizer=CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=16),
        unet=unet.eval(),
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def render(pipeline, prompt="a red fox", steps=2, seed=0, output_type="pt"):
    noise = torch.Generator().manual_seed(seed)
    images = pipeline(prompt, num_inference_steps=steps, generator=noise, output_type=output_type)
    return images.images[0]


def save_diffusers_adapter(pipeline, folder: Path, seed, parts=tuple(_TARGETS)) -> Path:
    """As diffusers' training scripts save one: rank 4, with an alpha of 10 in the header."""
    arguments = {}
    for part in parts:
        config = LoraConfig(r=4, lora_alpha=10, target_modules=_TARGETS[part])
        arguments[f"{part}_lora_layers"] = _random_layers(getattr(pipeline, part), config, seed)
        arguments[f"{part}_lora_adapter_metadata"] = config.to_dict()
    pipeline.save_lora_weights(folder, **arguments)
    return folder / WEIGHTS


def save_kohya_adapter(pipeline, folder: Path, seed) -> Path:
    """As kohya's scripts save one: rank 4, with an alpha beside each module."""
    tensors = {}
    for part, prefix, alpha in (
        ("unet", "lora_unet", 2),
        ("text_encoder", "lora_te_text_model", 6),
    ):
        config = LoraConfig(r=4, target_modules=_TARGETS[part])
        for key, tensor in _random_layers(getattr(pipeline, part), config, seed).items():
            module, _, matrix = key.removeprefix("text_model.").partition(".lora_")
            name = f"{prefix}_{module.replace('.', '_')}"
            tensors[f"{name}.lora_{'down' if matrix[0] == 'A' else 'up'}.weight"] = tensor
            tensors[f"{name}.alpha"] = torch.tensor(float(alpha))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    return folder / WEIGHTS


def _random_layers(model, config, seed):
    adapted = copy.deepcopy(model)
    adapted.add_adapter(config)
    generator = torch.Generator().manual_seed(seed)
    return {
        key: torch.randn(tensor.shape, generator=generator) / 10
        for key, tensor in get_peft_model_state_dict(adapted).items()
    }
