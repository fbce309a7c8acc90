"""Makes output all or nothing."""
