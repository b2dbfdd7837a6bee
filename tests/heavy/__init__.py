"""Tests against frameworks that are too large for `make test`. Run them with `make test-heavy`."""
