"""Nodes that write or read a shuffle."""
