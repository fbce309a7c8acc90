"""The built-in kinds of dataset."""
