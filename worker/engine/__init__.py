"""Schedules a step, runs it and commits its tokens."""
