"""Conversions between lorafleet's values and their protobuf messages."""
