"""What the metrics back ends share."""
