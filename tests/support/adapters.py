"""PEFT adapter folders of random tensors, written without importing PEFT."""

import json
from collections.abc import Mapping
from pathlib import Path


def write_adapter(
    folder: Path,
    *,
    seed: int = 0,
    rank: int = 4,
    alpha: float = 8,
    modules: int = 2,
    width: int = 64,
    dtype: str = "float32",
    config: Mapping[str, object] | None = None,
) -> Path:
    """Write an adapter for the square linear layers `layers.0.proj`, `layers.1.proj` and so on.

    Equal arguments give equal bytes. `config` adds to or replaces keys of the config file.
    """
    # Imported here, so that tests which write no adapter do not wait for torch.
    import torch
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(seed)
    tensors = {
        f"base_model.model.layers.{layer}.proj.lora_{matrix}.weight": (
            torch.randn(shape, generator=generator).div_(10).to(getattr(torch, dtype))
        )
        for layer in range(modules)
        for matrix, shape in (("A", (rank, width)), ("B", (width, rank)))
    }
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": None,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": ["proj"],
        "bias": "none",
        **(config or {}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))
    return folder
