"""The engine's own blocks, spill files and memory."""
