"""What stands behind a gateway. These share the cores with it, so they do next to nothing."""
