"""Decides how a job runs: from lineage, through an ordered list of rules, to a frozen plan."""
