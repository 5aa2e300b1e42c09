"""Serves registered adapters by name from vLLM's server, its `LLM` class and its async engine."""

from lorafleet.engines.vllm.adapters import Adapters, AsyncAdapters
from lorafleet.engines.vllm.server import Middleware

__all__ = ["Adapters", "AsyncAdapters", "Middleware"]
