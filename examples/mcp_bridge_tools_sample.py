"""Custom tools. Copy this file next to trunkline.conf, and it is served as the type `sample`."""

import asyncio
from typing import Annotated

from msgspec import Meta

from trunkline.tools import Context, Refused, ToolType

tools = ToolType("sample", version="1.0.0")


@tools.tool
def add(num1: float, num2: float) -> float:
    """Add two numbers."""
    return num1 + num2


@tools.tool(title="Who am I?", opts={"site": "main office"})
def whoami(context: Context) -> str:
    """Tell who the gateway takes the caller for."""
    return f"{context.claims.get('sub', 'anonymous')} at the {context.opts['site']}"


@tools.tool
async def count(to: Annotated[int, Meta(ge=1, le=100)], context: Context) -> str:
    """Count slowly, reporting progress."""
    for number in range(1, to + 1):
        await asyncio.sleep(0.05)
        context.progress(number, to)
    return f"Counted to {to}."


@tools.tool(
    input_schema={
        "type": "object",
        "properties": {"dividend": {"type": "number"}, "divisor": {"type": "number"}},
        "required": ["dividend", "divisor"],
    }
)
def divide(dividend: float, divisor: float) -> float:
    """Divide one number by another."""
    if divisor == 0:
        raise Refused("The divisor must not be 0.")
    return dividend / divisor
