"""Batches: the runs of records that move between steps, and what keeps them apart."""
