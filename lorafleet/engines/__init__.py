"""Integrations that apply leased adapters in an inference engine."""
