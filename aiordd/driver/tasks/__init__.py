"""One task, seen from the driver: what it needs, its attempts and its progress."""
