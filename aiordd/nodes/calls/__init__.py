"""Steps whose calls overlap: async functions and threads."""
