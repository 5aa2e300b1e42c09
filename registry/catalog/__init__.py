"""Adapters, versions and licence terms: the pure edits, and their transactions."""
