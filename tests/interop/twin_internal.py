"""The client matrix's server as an internal one, which cannot ask its caller anything."""

import threading
import time
from collections import defaultdict

from trunkline.tools import Context, ToolType

WATCHED = "test://watched-resource"

tools = ToolType("internal")
events = defaultdict(threading.Event)


@tools.tool
def add(a: int, b: int) -> str:
    return str(a + b)


@tools.tool
def test_tool_with_progress(context: Context) -> str:
    for done in 0, 50, 100:
        context.progress(done, 100)
        time.sleep(0.02)
    return "Done."


@tools.tool
def hang(tag: str, context: Context) -> None:
    events[f"{tag} started"].set()
    while not context.cancelled:
        time.sleep(0.01)
    events[f"{tag} cancelled"].set()


@tools.tool
def until(event: str) -> str:
    return event if events[event].wait(30) else "It never happened."


@tools.tool
def touch() -> None:
    tools.resource_updated(WATCHED)


@tools.resource(WATCHED)
def watched() -> str:
    return "Watched."


@tools.prompt
def test_prompt_with_arguments(arg1: str, arg2: str) -> str:
    return f"{arg1} and {arg2}"
