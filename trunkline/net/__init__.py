"""Non-blocking I/O on the gevent loop."""
