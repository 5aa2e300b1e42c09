"""Decides whether an adapter fits a base model."""

from lorafleet.fit.base_model import BaseModel, open_base_model

__all__ = ["BaseModel", "open_base_model"]
