"""Faults and churn under verified load: `python -m tests.chaos`."""
