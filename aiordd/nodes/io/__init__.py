"""Nodes that read or write: sources, files, caches and checkpoints."""
