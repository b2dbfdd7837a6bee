"""What an error or a response means, and how long it asks a caller to wait."""
