"""Writing, reading, combining and sorting shuffled records within a memory budget."""
