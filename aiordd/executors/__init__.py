"""Where tasks run, and how the driver talks to them."""
