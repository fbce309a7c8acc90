"""One file for each rule. `planner/planning.py` has their order."""
