"""Clients that keep one request in flight each, and verify every reply."""
