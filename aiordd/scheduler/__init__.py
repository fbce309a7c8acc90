"""Turns lineage into stages and tasks, and runs them."""
