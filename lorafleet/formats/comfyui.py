"""The dialect of ComfyUI and ai-toolkit: `diffusion_model.M.lora_A.weight`, maybe with alphas."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lorafleet.formats import diffusers
from lorafleet.formats.header import Header
from lorafleet.formats.reading import Reading

DIALECT = "comfyui"
PREFIX = re.compile(r"(model\.)?diffusion_model\.|text_encoders\.")


def read(header: Header, config: Mapping[str, Any] | None, alpha: float | None) -> Reading:
    """Keys end as in diffusers. Names are those of the original model, not of diffusers' port."""
    return replace(diffusers.read(header, config, alpha), dialect=DIALECT)
