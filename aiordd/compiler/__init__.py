"""Turns functions into expression trees, and a run of steps into one loop."""
