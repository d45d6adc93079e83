"""The `connector` process: Trunkline's own MQTT client.

Southward, the `Fleet` finds devices and calls them. Northward, `Hosting` offers the upstreams to
MQTT clients. `Cluster` finds the other nodes.
"""

from trunkline.actors.directory import Directory
from trunkline.actors.process import Process
from trunkline.actors.supervisor import Child
from trunkline.services.connector.fleet import Fleet


def tree(process: Process) -> list[Child]:
    children = [Child("directory", Directory), Child("fleet", Fleet, needs=("directory",))]
    if process.settings.cluster_secret:
        from trunkline.services.connector.cluster import Cluster

        children.append(Child("cluster", Cluster, needs=("directory",)))
    if process.settings.serves_mqtt:
        children += _northward()
    return children


def _northward() -> list[Child]:
    from trunkline.actors.audit import Audit
    from trunkline.actors.edge.announcer import Announcer
    from trunkline.actors.edge.dispatcher import Dispatcher
    from trunkline.actors.edge.switchboard import Switchboard
    from trunkline.services.connector.hosting import Hosting

    return [
        Child("audit", Audit),
        Child("switchboard", Switchboard, needs=("directory", "audit")),
        Child("announcer", Announcer, needs=("directory", "switchboard")),
        Child("dispatcher", Dispatcher, needs=("switchboard", "announcer")),
        Child("hosting", Hosting, needs=("directory", "switchboard", "announcer", "dispatcher")),
    ]
