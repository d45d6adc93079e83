"""The `connector` process: Trunkline's own MQTT client.

Southward, the `Fleet` finds devices and calls them. Northward, `Hosting` offers the upstreams to
MQTT clients. `Cluster` finds the other nodes.
"""

from trunkline.actors.directory import Directory
from trunkline.actors.process import Process
from trunkline.actors.supervisor import Child
from trunkline.services.connector.fleet import Fleet


def tree(process: Process) -> list[Child]:
    return [Child("directory", Directory), Child("fleet", Fleet, needs=("directory",))]
