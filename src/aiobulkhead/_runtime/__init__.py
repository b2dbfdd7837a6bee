"""How a caller waits and how time passes, on asyncio, trio and threads."""
