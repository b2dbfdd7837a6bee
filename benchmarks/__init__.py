"""Benchmarks. Run all of them with `make bench`, or one with `python -m benchmarks.NAME`."""
