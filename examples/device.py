"""A simulated door. Run: python examples/device.py [mqtt://host:port]"""

import signal
import sys
from typing import Annotated

from msgspec import Meta

from trunkline.sim import Device
from trunkline.tools import Refused, ToolType

tools = ToolType("building/door", instructions="The front door.")
state = {"bolted": False}


@tools.tool
def unlock(seconds: Annotated[int, Meta(ge=1, le=60)] = 5) -> str:
    """Release the latch for a while."""
    if state["bolted"]:
        raise Refused("The door is bolted. Call bolt with on=false first.")
    return f"Unlocked for {seconds} s."


@tools.tool
def bolt(on: bool) -> str:
    """Shoot or draw the bolt."""
    state["bolted"] = on
    return "Bolted." if on else "Unbolted."


if __name__ == "__main__":
    with Device("door-1", tools, *sys.argv[1:]) as door:
        print(f"{door.id} is online as {door.name}. Ctrl-C stops it.", flush=True)
        try:
            signal.pause()
        except KeyboardInterrupt:
            print(f"It ran: {door.calls}")
