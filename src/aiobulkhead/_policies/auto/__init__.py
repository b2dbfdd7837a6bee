"""The default policy."""

from .policy import Auto

__all__ = ["Auto"]
