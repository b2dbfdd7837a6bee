"""Real clients, servers and processes, on loopback."""
