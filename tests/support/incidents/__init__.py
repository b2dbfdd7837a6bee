"""Random incidents, simulated event by event with no asyncio, so that hundreds are affordable."""
