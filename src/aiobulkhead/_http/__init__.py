"""What the HTTP client adapters share. Nothing here imports a client library."""
