"""Fuzzers for the parsers that read what callers send. They run outside CI."""
