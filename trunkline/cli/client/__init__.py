"""The commands' MCP client. It blocks, on the standard library, and so is quick to start."""
