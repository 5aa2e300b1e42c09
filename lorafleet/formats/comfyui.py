"""The dialect of ComfyUI and ai-toolkit: `diffusion_model.M.lora_A.weight`, maybe with alphas."""

import re

from lorafleet.formats.diffusers import header_alpha_scales
from lorafleet.formats.header import Header
from lorafleet.formats.pairs import DOWN_UP, LORA_A_B, SCALARS, Spelling, pair_up
from lorafleet.formats.reading import Reading

DIALECT = "comfyui"
PREFIX = re.compile(r"(model\.)?diffusion_model\.|text_encoders\.")

_SPELLING: Spelling = {**LORA_A_B, **DOWN_UP, **SCALARS, ".lora_A": "a", ".lora_B": "b"}


def read(header: Header, alpha: float | None) -> Reading:
    pairs = pair_up(header.tensors.values(), _SPELLING)
    return Reading(DIALECT, header, pairs, header_alpha_scales(header, pairs, alpha))
