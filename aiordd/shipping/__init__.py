"""What travels between processes: functions, errors and shared state."""
