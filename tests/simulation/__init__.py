"""Whole control laws under simulated load, on virtual time."""
