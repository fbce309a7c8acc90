"""The model: nodes, dependencies, partitioners, task contexts and errors."""
