"""What the adapters for servers share, and the parts of the ASGI middleware."""
