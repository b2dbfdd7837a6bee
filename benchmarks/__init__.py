"""`make bench` runs these and updates the docs. `python -m benchmarks.NAME` only prints."""
