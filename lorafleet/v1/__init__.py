"""Stubs generated from protos/lorafleet/v1 by `make protos`."""
