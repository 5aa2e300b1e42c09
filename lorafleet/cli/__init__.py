"""The lorafleet command."""
