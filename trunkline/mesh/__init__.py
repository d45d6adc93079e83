"""How the processes find and talk to each other, over ZeroMQ."""
