"""SharedLimit against real Redis servers."""
