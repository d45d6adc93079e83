"""The tool that every server of a chaos run has. It writes down each time that it runs."""

import os
import resource
import time

from trunkline.tools import ToolType


def perform(file, server, tag, seconds=0, copies=1):
    """The monotonic clock is the same in all processes of a host."""
    line = f"{tag[:64]} {server} {time.monotonic()}\n"
    with open(file, "a") as output:
        output.write(line)
    time.sleep(seconds)
    return f"{server} ran {tag}" * int(copies)


def tool_type(file, server):
    tools = ToolType(server)

    @tools.tool
    def act(tag: str, seconds: float = 0, copies: int = 1) -> str:
        """Record the call, and take a while over it."""
        return perform(file, server, tag, seconds, copies)

    return tools


def hosted(file, server):
    """For a child of the gateway, whose record must outlast a limit on the size of files."""
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
    with open(f"{file}.{server}", "w") as output:
        output.write(str(os.getpid()))
    return tool_type(file, server)
