"""The `upstream-KEY` process: runs one hosted server, or the custom tools, for every edge."""

from trunkline.actors.process import Process
from trunkline.actors.supervisor import Child
from trunkline.services.upstream.keeper import Keeper


def tree(process: Process) -> list[Child]:
    return [Child("keeper", Keeper)]
