"""What turns a dataset into a result."""
