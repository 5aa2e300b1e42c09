"""A LoRA adapter registry and GPU cache."""
