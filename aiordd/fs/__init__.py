"""The user's files: paths, listings and file systems."""
