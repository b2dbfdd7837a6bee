"""Every decision about a call, with no I/O, no event loop and no clock of its own."""
