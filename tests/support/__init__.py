"""What the tests and benchmarks stand on: servers, processes and adapter files."""
