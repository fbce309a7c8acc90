"""Each finished call's result, kept on disk."""
