"""An MCP-over-MQTT transport for a server of the official Python SDK."""

import asyncio
import json
import math

import anyio
import mcp_types as types
from mcp.shared.message import SessionMessage
from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions

# The protocol has these on the capability topic, which all clients share.
SHARED = "/list_changed", "/resources/updated"


class Device:
    """Calls `serve((read, write))` for each client's session."""

    def __init__(self, id, name, serve):
        self._id, self._name, self._serve = id, name, serve
        self._address = f"{id}/{name}"
        self._sessions = {}
        self._mqtt = Client(CallbackAPIVersion.VERSION2, id, protocol=MQTTv5)

    async def run(self, port):
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue()
        self._mqtt.on_connect = self._announce
        self._mqtt.on_message = lambda _, __, m: loop.call_soon_threadsafe(inbox.put_nowait, m)
        self._mqtt.will_set(f"$mcp-server/presence/{self._address}", b"", retain=True)
        self._mqtt.connect("127.0.0.1", port, properties=self._properties(PacketTypes.CONNECT))
        self._mqtt.loop_start()
        async with anyio.create_task_group() as self._tasks:
            while True:
                self._take(await inbox.get())

    def _properties(self, packet):
        properties = Properties(packet)
        properties.UserProperty = [
            ("MCP-COMPONENT-TYPE", "mcp-server"),
            ("MCP-MQTT-CLIENT-ID", self._id),
        ]
        return properties

    def _publish(self, topic, payload, retain=False):
        self._mqtt.publish(topic, payload, 0, retain, self._properties(PacketTypes.PUBLISH))

    def _announce(self, *_):
        self._mqtt.subscribe(f"$mcp-server/{self._address}")
        params = {"server_name": self._name, "description": "", "meta": {}}
        online = {"jsonrpc": "2.0", "method": "notifications/server/online", "params": params}
        self._publish(f"$mcp-server/presence/{self._address}", json.dumps(online), retain=True)

    def _take(self, packet):
        message = types.jsonrpc_message_adapter.validate_json(packet.payload)
        method = getattr(message, "method", "")
        client = dict(packet.properties.UserProperty)["MCP-MQTT-CLIENT-ID"]
        if method in ("initialize", "notifications/disconnected") and client in self._sessions:
            self._sessions.pop(client).close()
        if method == "initialize":
            self._open(client)
        if client in self._sessions:
            self._sessions[client].send_nowait(SessionMessage(message))

    def _open(self, client):
        topic = f"$mcp-rpc/{client}/{self._address}"
        self._mqtt.subscribe(topic, options=SubscribeOptions(noLocal=True))
        self._sessions[client], read = anyio.create_memory_object_stream(math.inf)
        write, written = anyio.create_memory_object_stream(math.inf)
        self._tasks.start_soon(self._serve, (read, write))
        self._tasks.start_soon(self._send, topic, written)

    async def _send(self, topic, written):
        async for item in written:
            shared = getattr(item.message, "method", "").endswith(SHARED)
            payload = item.message.model_dump_json(by_alias=True, exclude_unset=True)
            self._publish(f"$mcp-server/capability/{self._address}" if shared else topic, payload)
