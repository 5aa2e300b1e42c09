"""Fixtures for a running registry with its agents."""
