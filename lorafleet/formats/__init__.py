"""Decides what an adapter's bytes mean, without I/O and without torch."""
