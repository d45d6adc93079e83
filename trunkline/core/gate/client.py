"""The guard of a connection that is an MCP client."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Raw

from trunkline.core import jsonrpc, topics, vouch
from trunkline.core.audit import Line
from trunkline.core.gate import acl, announcement, messages, packets
from trunkline.core.gate.guard import UNDECLARED, Diverted, Guard, Route, read_topic, signature
from trunkline.core.gate.messages import Checked, Denied
from trunkline.core.gate.packets import Properties, Publish
from trunkline.core.gate.site import Caller, Site
from trunkline.core.grant import Grant
from trunkline.core.presence import DISCONNECTED
from trunkline.core.roles import UNRESTRICTED, Role
from trunkline.core.topics import OWN_ID_PREFIX, Kind, Topic

if TYPE_CHECKING:
    from trunkline.core.gate.adapter import Adapter

NAME_FILTERS, RBAC = "MCP-SERVER-NAME-FILTERS", "MCP-RBAC"
MAX_WATCHED_CALLS = 4096  # Past it, the oldest is audited as `unknown`.
MAX_SESSIONS = 16_384  # With hosted servers, and with devices that need adapting to.

_GOODBYE = jsonrpc.notification(DISCONNECTED)
_NO_ARGUMENTS = Raw(b"{}")
_ROOTS_CHANGED = "notifications/roots/list_changed"
# TypeScript devices ignore a request whose id is falsy, and Python clients start at 0.
_STAND_INS = {b"0": b'"_tl:0"', b'""': b'"_tl:"'}
_STOOD_FOR = {stand_in: original for original, stand_in in _STAND_INS.items()}


class ClientGuard(Guard):
    __slots__ = ("_calls", "_fragile", "_present", "_sessions")
    side = "mcp-client"

    def __init__(self, site: Site, caller: Caller, grant: Grant, *, declared: bool) -> None:
        super().__init__(site, caller, grant, declared=declared)
        self._calls: dict[tuple[str, bytes], tuple[Line, float]] = {}  # By device and request id.
        self._sessions: dict[tuple[str, str], Adapter | None] = {}  # By server id and name.
        self._fragile = False  # Whether it is the Erlang SDK, which notifications on RPC crash.
        self._present = False  # Whether a server may hold a session with it.
        self.regrant(grant)

    def suggestions(self) -> Properties:
        found = []
        if self.grant.filters is not None:
            found.append((NAME_FILTERS, jsonrpc.encode(self.grant.filters)))
        if self.grant.roles is not None:
            roles = [{"server_name": name, "role_name": role} for name, role in self.grant.roles]
            found.append((RBAC, jsonrpc.encode(roles)))
        return [packets.user_property(name, value.decode()) for name, value in found]

    def will(self, will: Publish | None) -> Publish:
        """Always the specification's: Erlang's is empty and retained, and Python's malformed."""
        own = Topic(Kind.CLIENT_PRESENCE, cid=self.caller.client_id)
        if will and read_topic(will.topic) != own:
            raise Denied("a client's will must be on its own presence topic")
        if will:
            self._fragile = not (self.declared or will.payload)
        return self._notice(own, _GOODBYE, will.first & packets.QOS if will else 0)

    def leave(self) -> list[Publish]:
        for call in list(self._calls):
            self._end_call(call, "unknown")
        return [self.will(None)] if self._present else []

    def answer(self, message: Publish, denial: Denied) -> Publish | None:
        with suppress(Denied):
            topic, cid = read_topic(message.topic), self.caller.client_id
            request_id = messages.describe(message.payload)[0]
            if request_id and topic.kind in (Kind.CONTROL, Kind.RPC) and topic.cid in ("", cid):
                error = jsonrpc.RpcError(denial.code, f"Not sent: {denial}")
                return Publish(
                    topic._replace(kind=Kind.RPC, cid=cid).text().encode(),
                    jsonrpc.response(request_id, error.body(), is_error=True),
                    packets.write_properties(signature("mcp-server", topic.sid)),
                )
        return None

    def _may_publish(self, topic: Topic) -> Topic:
        if not acl.client_may_publish(topic, self.caller.client_id, self.grant):
            raise Denied("a client may publish only under its own id, to servers in its filters")
        return self._genuine(topic)

    def _may_receive(self, topic: Topic) -> Topic:
        if not acl.client_may_receive(topic, self.caller.client_id, self.grant):
            raise Denied("not for this client")
        return self._genuine(topic)

    def _may_subscribe(self, wanted: Topic) -> Topic:
        # The Erlang SDK ignores the suggested filters, and stops if its own is refused. It is
        # told of no more servers for asking, since every delivery is checked.
        if wanted.kind is Kind.SERVER_PRESENCE and not self.declared:
            return wanted
        if not acl.client_may_receive(wanted, self.caller.client_id, self.grant):
            raise Denied("a client may subscribe only under its own id, and within its filters")
        return wanted

    def _genuine(self, topic: Topic) -> Topic:
        if not topic.sid.startswith(OWN_ID_PREFIX) and self.site.is_hosted(topic.name):
            raise Denied(f"{topic.name!r} is a hosted server, and this is not its id")
        return topic

    def _role(self, topic: Topic, defined: tuple[Role, ...] | None = None) -> Role:
        if self.grant.roles is None:
            return UNRESTRICTED
        if defined is None:
            defined = self.site.roles(topic)
        if defined is None and topic.name in dict(self.grant.roles):
            # Where roles are optional, not knowing this one must not lift its limits.
            raise Denied(f"the server {topic.sid!r} has not announced its roles")
        role = self.grant.role(topic.name, defined or ())
        if role is None:
            raise Denied(f"this client has no role that {topic.name!r} defines")
        return role

    def _check(self, message: Publish, route: Route) -> None:
        if route.topic.kind is Kind.CONTROL:
            self._check_initialize(message, route)
        elif route.topic.kind is Kind.CLIENT_PRESENCE:
            if message.payload and messages.read(message.payload).method != DISCONNECTED:
                raise Denied(f"a client's presence topic takes only {DISCONNECTED}")
            message.payload, self._present = _GOODBYE, False
        elif messages.read(message.payload).method == _ROOTS_CHANGED:
            message.payload = jsonrpc.notification(_ROOTS_CHANGED)
        else:  # Python devices run whatever arrives here.
            raise Denied(f"a client's capability topic takes only {_ROOTS_CHANGED}")

    def _check_initialize(self, message: Publish, route: Route) -> None:
        topic = route.topic
        self._role(topic)
        request = messages.read(message.payload)
        if request.method != "initialize" or not request.id:
            raise Denied("a control topic takes only an initialize request")
        cid, adapter = self.caller.client_id, None
        if route.is_hosted:
            proof = vouch.vouch(self.site.vouch_key, self.caller.identity, topic.text(), cid)
            vouched = packets.user_property(topics.VOUCHED_IDENTITY, proof)
            message.properties += packets.write_properties([vouched])
        else:
            from trunkline.core.gate.adapter import Adapter  # It loads the schema library.

            if request.id in _STAND_INS:
                request.set_id(_STAND_INS[request.id])
            adapter = Adapter(request)
        if len(self._sessions) >= MAX_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        self._sessions[topic.sid, topic.name] = adapter
        message.payload, self._present = request.written, True

    def _check_rpc(self, payload: bytes, route: Route, first: int) -> bytes:
        if first & packets.DUPLICATE:
            raise Denied("it was sent before a reconnect, and may have run; it is not sent again")
        topic = route.topic
        role = self._role(topic)
        if route.is_hosted:
            if (topic.sid, topic.name) not in self._sessions:
                # A session under this id that is still open could be another user's.
                raise Denied("send initialize first")
            if role is UNRESTRICTED:
                return payload  # The connector reads it, and audits it.
        request = messages.read(payload)
        if role is not UNRESTRICTED:
            messages.authorize(request, role)
        if not route.is_hosted:
            method = request.method
            if request.id in _STAND_INS and method:
                request.set_id(_STAND_INS[request.id])
            if "arguments" not in request.params and method in ("tools/call", "prompts/get"):
                request.set_param("arguments", _NO_ARGUMENTS)  # Erlang crashes without them.
            if self._sessions and (adapter := self._sessions.get((topic.sid, topic.name))):
                adapter.adapt_request(request, self.site.tools(topic))
            if method == "tools/call":
                self._begin_call(request, topic)
        self._present = True
        return request.written

    def _begin_call(self, request: Checked, topic: Topic) -> None:
        call, calls = (topic.sid, request.id), self._calls
        if call in calls:
            self._end_call(call, "unknown")
        elif len(calls) >= MAX_WATCHED_CALLS:
            self._end_call(next(iter(calls)), "unknown")
        who, cid, tool = self.caller.identity, self.caller.client_id, request.subject[:200]
        line = Line("", who, cid, "tools/call", topic.name, tool, topic.sid, "")
        if self.site.audit_arguments:
            line.arguments = Raw(jsonrpc.one_line(bytes(request.params["arguments"])))
        calls[call] = line, self.site.clock()

    def _end_call(self, call: tuple[str, bytes], outcome: str) -> None:
        line, began = self._calls.pop(call)
        line.outcome, line.ms = outcome, int((self.site.clock() - began) * 1e6) / 1000
        self.site.report(line)

    def _must_see(self, route: Route) -> bool:
        is_confined = self.grant.roles is not None or self._fragile
        return is_confined or not (route.is_hosted and route.is_rpc)

    def _filter(self, message: Publish, route: Route) -> bool:
        topic = route.topic
        if not route.is_rpc and topic.kind is Kind.SERVER_PRESENCE:
            self._filter_presence(message, topic)
            return True
        role = self._role(topic)
        try:
            parsed = jsonrpc.parse(message.payload)
        except jsonrpc.RpcError as error:
            if role is UNRESTRICTED and messages.is_utf8(message.payload):
                return False
            raise Denied(error.message) from None
        if not parsed.method:
            return self._filter_response(message, parsed, route, role)
        if self._fragile and route.is_rpc and not parsed.id and parsed.method != DISCONNECTED:
            raise Denied("it would crash this client")
        if parsed.method == "notifications/resources/updated" and not role.allows_resource(
            jsonrpc.field(parsed.params, "uri", str) or ""
        ):
            raise Denied("not a resource of this role")
        return False

    def _filter_response(
        self, message: Publish, response: jsonrpc.Message, route: Route, role: Role
    ) -> bool:
        topic, request_id, result = route.topic, bytes(response.id), response.result
        if (call := (topic.sid, request_id)) in self._calls:
            failed = result and result.get("isError") == jsonrpc.TRUE
            self._end_call(call, "error" if result is None else "tool_error" if failed else "ok")
        changed = False
        if self._sessions and (adapter := self._sessions.get((topic.sid, topic.name))):
            if offer := adapter.second_offer(response, UNDECLARED in message.properties):
                raise Diverted(self._notice(topic._replace(kind=Kind.CONTROL), offer))
            changed = result is not None and adapter.adapt_result(result)
            if not adapter.needed:
                del self._sessions[topic.sid, topic.name]
        if result and role is not UNRESTRICTED:
            changed |= messages.confine(result, role)
        if changed:
            message.payload = messages.replace_member(message.payload, "result", result)
        if request_id in _STOOD_FOR and not route.is_hosted:
            original = Raw(_STOOD_FOR[request_id])
            message.payload = messages.replace_member(message.payload, "id", original)
            return True
        return changed

    def _filter_presence(self, message: Publish, topic: Topic) -> None:
        if message.payload:
            said = announcement.read(message.payload, topic.name)
            self.site.hear(topic, said.roles)
            message.payload = announcement.written(said, self._role(topic, said.roles))
        elif topic.name not in dict(self.grant.roles or ()):
            self._role(topic, ())
        if topics.COMPONENT_TYPE.encode() not in message.properties:  # Erlang clients need it.
            message.properties += packets.write_properties(signature("mcp-server", topic.sid))
