"""The few MQTT 5 packets that the clients and devices here need, at QoS 0."""

CONNACK, PUBLISH, SUBACK, PINGRESP = 0x20, 0x30, 0x90, 0xD0
PINGREQ, DISCONNECT = b"\xc0\x00", b"\xe0\x00"
CLIENT, SERVER = b"mcp-client", b"mcp-server"
CLIENT_ID = b"MCP-MQTT-CLIENT-ID"
KEEPALIVE = 3600  # Longer than any run, so that nothing has to ping.


def sized(data: bytes) -> bytes:
    """The data after its length as a variable byte integer."""
    size = len(data)
    if size < 128:
        return b"%c%b" % (size, data)
    if size < 16384:
        return b"%c%c%b" % (size & 127 | 128, size >> 7, data)
    return b"%c%c%c%b" % (size & 127 | 128, size >> 7 & 127 | 128, size >> 14, data)


def string(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data


def sent_by(component: bytes, client_id: bytes = b"") -> bytes:
    """The user properties of MCP over MQTT."""
    pairs = (b"MCP-COMPONENT-TYPE", component), (CLIENT_ID, client_id)
    return sized(b"".join(b"\x26" + string(key) + string(value) for key, value in pairs if value))


def connect(client_id: bytes, component: bytes, will_topic: bytes = b"") -> bytes:
    """With a will, it is empty and retained, as a device's is."""
    flags = 0x26 if will_topic else 0x02
    will = b"\0" + string(will_topic) + string(b"") if will_topic else b""
    head = string(b"MQTT") + bytes([5, flags]) + KEEPALIVE.to_bytes(2) + sent_by(component)
    return b"\x10" + sized(head + string(client_id) + will)


def subscribe(*filters: bytes) -> bytes:
    no_local = b"\x04"
    return b"\x82" + sized(b"\0\1\0" + b"".join(string(each) + no_local for each in filters))


def publish(topic: bytes, properties: bytes, payload: bytes, retain: bool = False) -> bytes:
    return b"%c%b" % (PUBLISH | retain, sized(string(topic) + properties + payload))


def _number(data: bytes, at: int) -> tuple[int, int]:
    """A variable byte integer, and where it ends."""
    value = shift = 0
    while data[at] & 128:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1


def split(data: bytes) -> tuple[list[tuple[int, bytes]], bytes]:
    """Each whole packet's type and body, and the bytes left over."""
    packets, at = [], 0
    while at < len(data):
        try:
            size, start = _number(data, at + 1)
        except IndexError:
            break
        if start + size > len(data):
            break
        packets.append((data[at] & 0xF0, data[start : start + size]))
        at = start + size
    return packets, data[at:]


def read_publish(body: bytes) -> tuple[bytes, bytes, bytes]:
    """The topic, the properties and the payload."""
    end = 2 + (body[0] << 8 | body[1])
    size, start = _number(body, end)
    return body[2:end], body[start : start + size], body[start + size :]
