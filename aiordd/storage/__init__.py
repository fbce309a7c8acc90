"""Blocks, the record codec, memory budgets and file systems."""
