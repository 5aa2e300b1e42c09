"""Serves registered adapters by name from SGLang's HTTP server."""

from lorafleet.engines.sglang.server import Middleware

__all__ = ["Middleware"]
