"""Pure logic: no socket, no clock."""
