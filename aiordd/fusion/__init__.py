"""Compiles a run of plain steps, and what consumes it, into one loop."""
