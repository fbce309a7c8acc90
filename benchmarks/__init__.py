"""The benchmark harness: run `python -m benchmarks --help`."""
