"""What the guards of devices and of clients have in common."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from trunkline.core import topics
from trunkline.core.gate import acl, packets
from trunkline.core.gate.messages import Denied
from trunkline.core.gate.packets import Properties, Publish, Reason, Refusal
from trunkline.core.gate.site import Caller, Site
from trunkline.core.grant import Grant
from trunkline.core.topics import Kind, Topic

MAX_ROUTES = 256  # Verdicts remembered for one connection, in each direction.
# On the replies of a device whose CONNECT had no component type, for its client's guard, which may
# be on another node. That is how the Erlang SDK shows when it has agreed to the client's revision.
UNDECLARED = packets.write_properties([packets.user_property("TRUNKLINE-UNDECLARED", "1")])
_SET_BY_THE_GATE = (
    topics.COMPONENT_TYPE,
    topics.CLIENT_ID,
    topics.VOUCHED_IDENTITY,
    topics.ANNOUNCED_AT,
    topics.DUE,
)


class Route(NamedTuple):
    topic: Topic  # As everyone else knows it.
    onward: bytes  # As the packet's next receiver does.


class Diverted(Denied):
    """The connection does not get this message; the broker gets another in answer to it."""

    def __init__(self, answer: Publish) -> None:
        super().__init__("answered by the gate")
        self.answer = answer


def signature(side: str, client_id: str) -> Properties:
    """The two user properties that every MCP message has."""
    return [
        packets.user_property(topics.COMPONENT_TYPE, side),
        packets.user_property(topics.CLIENT_ID, client_id),
    ]


class Guard(ABC):
    """Checks and translates one connection's packets on the protocol's topics."""

    __slots__ = (
        "_receives",
        "_sends",
        "_signed",
        "_unsigned",
        "caller",
        "declared",
        "grant",
        "omitted",
        "site",
    )
    side: ClassVar[acl.Side]

    def __init__(self, site: Site, caller: Caller, grant: Grant, *, declared: bool) -> None:
        """`declared`: whether CONNECT gave the component type, which the Erlang SDK omits."""
        self.site, self.caller, self.grant, self.declared = site, caller, grant, declared
        self._sends: dict[bytes, Route] = {}
        self._receives: dict[bytes, Route] = {}
        self._unsigned: bytes | None = None
        self._signed = b""
        self.omitted = b""  # A subscription that must go ahead of the message just published.

    def regrant(self, grant: Grant) -> None:
        """The rules or the hosted names have changed. Raises Refusal if the connection must end."""
        if grant.refusal:
            raise Refusal(Reason.NOT_AUTHORIZED, grant.refusal)
        self.grant = grant
        self._sends.clear()
        self._receives.clear()

    def publish(self, message: Publish) -> None:
        """Turn the connection's message into what the broker gets, or raise Denied."""
        route = self._sends.get(message.topic)
        if route is None:
            topic = self._may_publish(read_topic(message.topic))
            self.site.check_levels(onward := self.site.on_broker(topic))
            route = _remember(self._sends, message.topic, Route(topic, onward))
        if message.properties != self._unsigned:
            self._signed, self._unsigned = self._sign(message.properties), message.properties
        message.properties = self._signed
        message.first &= ~packets.RETAIN  # A retained call would run again on each reconnect.
        self._check(message, route.topic)
        message.topic = route.onward

    def deliver(self, message: Publish) -> None:
        """Turn the broker's message into what the connection gets, or raise Denied."""
        route = self._receives.get(message.topic)
        if route is None:
            own = self._may_receive(topic := read_topic(message.topic, self.site.broker_prefix))
            route = _remember(self._receives, message.topic, Route(topic, own.text().encode()))
        self._filter(message, route.topic)
        message.topic = route.onward

    def subscribe(self, pattern: bytes) -> Topic:
        """The subscription as everyone else would know it. Raises Denied."""
        wanted = acl.parse_filter(packets.text(pattern))
        if wanted is None:
            raise Denied("a subscription must name one kind of MCP topic, and cannot be shared")
        return self._may_subscribe(wanted)

    def unsubscribe(self, pattern: bytes) -> bytes:
        wanted = acl.parse_filter(packets.text(pattern))
        return self.site.on_broker(self._public(wanted)) if wanted else pattern

    def answer(self, message: Publish, denial: Denied) -> Publish | None:
        """What tells the sender of a denied message why."""
        return None

    @abstractmethod
    def will(self, will: Publish | None) -> Publish | None:
        """What stands for a missing will, or for one on the protocol's topics. Raises Denied."""

    @abstractmethod
    def suggestions(self) -> Properties:
        """For CONNACK."""

    @abstractmethod
    def leave(self) -> list[Publish]:
        """The connection has ended. Returns what tells the others so."""

    @abstractmethod
    def _may_publish(self, topic: Topic) -> Topic: ...

    @abstractmethod
    def _may_receive(self, topic: Topic) -> Topic: ...

    @abstractmethod
    def _may_subscribe(self, wanted: Topic) -> Topic: ...

    @abstractmethod
    def _check(self, message: Publish, topic: Topic) -> None:
        """The part of `publish` that depends on more than the topic."""

    @abstractmethod
    def _filter(self, message: Publish, topic: Topic) -> None:
        """The part of `deliver` that does."""

    def _public(self, topic: Topic) -> Topic:
        return topic

    def _notice(self, topic: Topic, payload: bytes, flags: int = 0) -> Publish:
        """A message of the gate's own making, in the connection's name."""
        return Publish(
            self.site.on_broker(topic), payload, self._sign(b""), packets.PUBLISH | flags
        )

    def _sign(self, encoded: bytes) -> bytes:
        """The properties, with the sender's true type and id: ESP32 boards send neither."""
        kept = signature(self.side, self.caller.client_id)
        for key, value in packets.read_properties(encoded):
            if key == packets.ALIAS:
                raise Refusal(Reason.BAD_ALIAS, "topic aliases were not offered")
            if key == packets.USER_PROPERTY:
                name, claim = packets.read_user_property(value)
                if name.upper() == topics.CLIENT_ID and claim != self.caller.client_id:
                    raise Denied(f"{topics.CLIENT_ID} is not the id of this connection")
                if name.upper().startswith(_SET_BY_THE_GATE):
                    continue
            kept.append((key, value))
        return packets.write_properties(kept)


def read_topic(encoded: bytes, prefix: bytes = topics.PREFIX.encode()) -> Topic:
    topic = topics.parse(packets.text(encoded), prefix.decode())
    if topic is None:
        raise Denied("the topic is reserved, and is not one of MCP over MQTT")
    return topic


def _remember(routes: dict[bytes, Route], key: bytes, route: Route) -> Route:
    if route.topic.kind is Kind.RPC:  # The other topics are seldom used twice.
        if len(routes) >= MAX_ROUTES:
            routes.clear()
        routes[key] = route
    return route
