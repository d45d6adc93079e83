"""The actors that processes share, and their supervisor."""
