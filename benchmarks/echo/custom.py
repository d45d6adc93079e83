"""`echo` as a custom tool."""

from trunkline.tools import ToolType

tools = ToolType("custom", version="1.0.0")


@tools.tool
def echo(text: str) -> str:
    """Return the given text."""
    return text
