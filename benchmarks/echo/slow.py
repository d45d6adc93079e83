"""Custom tools that echo after a wait. There are several, since each takes 1,024 calls at once."""

import asyncio

from trunkline.tools import ToolType

WAIT = 4.5
NAMES = "slow_a", "slow_b", "slow_c", "slow_d"

tools = ToolType("slow", version="1.0.0")


async def echo(text: str) -> str:
    """Return the given text, late."""
    await asyncio.sleep(WAIT)
    return text


for name in NAMES:
    tools.tool(name=name)(echo)
