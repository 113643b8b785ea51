"""Routed experts: which are in memory, and how the others get there in time."""
