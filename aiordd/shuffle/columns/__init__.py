"""Shuffles of pairs that are held as Arrow arrays. Each gives what its twin for rows would."""
