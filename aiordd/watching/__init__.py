"""What jobs are doing: their state, events, progress and traces."""
