"""Turning records into Arrow tables, and tables of different schemas into one."""
