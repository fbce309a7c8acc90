"""Where tasks run, and how the service talks to them."""
