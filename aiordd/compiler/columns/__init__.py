"""The column back end: plain functions as Arrow kernels, where those give Python's answer."""
