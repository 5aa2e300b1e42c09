"""One runtime that switches adapters in torch models, diffusers pipelines and FastVideo."""

from lorafleet.engines.torch.runtime import LoraRuntime

__all__ = ["LoraRuntime"]
