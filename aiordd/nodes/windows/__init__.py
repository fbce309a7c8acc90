"""Assigning records to windows by their times, and reading a closed window."""
