"""Nodes whose partitions each read a few of their parents', in the same task."""
