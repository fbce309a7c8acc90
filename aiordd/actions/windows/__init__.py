"""A feed: the job that reads a source, and closes its windows."""
