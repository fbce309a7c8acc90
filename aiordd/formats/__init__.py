"""Input formats, output formats and the committer."""
