"""Intervals, tests and checks: what the records show, and how surely."""
