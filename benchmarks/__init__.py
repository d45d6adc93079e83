"""Trunkline and other gateways, measured side by side. Needs Linux, for /proc and epoll."""
