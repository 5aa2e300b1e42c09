"""Reaching the files that a URI names."""
