"""What a bulkhead tells its operator: the log, and the history of its limit."""

from .history import HISTORY
from .journal import Journal, logger

__all__ = ["HISTORY", "Journal", "logger"]
