"""Gives Ray Data jobs the adapters that their rows name."""

from lorafleet.engines.ray.job import JobAdapters
from lorafleet.engines.ray.llm import with_adapters

__all__ = ["JobAdapters", "with_adapters"]
