"""Unlocks the door of device.py over MQTT. Run: python examples/mqtt_client.py [mqtt://host:port]"""

import sys

from trunkline.sim import Client

with Client("example-client", *sys.argv[1:]) as client:
    door = client.discover("building/door")
    tools = client.request(door, "tools/list")["tools"]
    print(f"{door.id} offers:", ", ".join(tool["name"] for tool in tools))
    print(client.call(door, "unlock", seconds=3)["content"][0]["text"])
