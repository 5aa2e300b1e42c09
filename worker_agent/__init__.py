"""The agent: one per GPU, it keeps verified adapters resident."""
