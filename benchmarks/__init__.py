"""Benchmarks. `python -m benchmarks.run --help` lists those of the router."""
