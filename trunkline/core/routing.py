"""Decides where a request goes, and whether this caller may send it there."""

import hashlib
from collections.abc import Iterable

from msgspec import Struct

from trunkline.core import jsonrpc, topics, uris
from trunkline.core.catalogue import Route
from trunkline.core.jsonrpc import Fields, RpcError, field, raw
from trunkline.core.names import TARGET
from trunkline.core.roles import Role
from trunkline.core.view import Shelf, View

_WHERE = {
    "tool_params": f'Pass its id in the argument "{TARGET}"; find_devices lists the ids.',
    "http_headers": f"The client must send its id in the header {TARGET}.",
    "jwt_claims": f"The caller's token must have its id in the claim {TARGET}.",
}


class Destination(Struct, frozen=True, gc=False):
    shelf: Shelf
    target: str  # Empty for a hosted server.
    name: str  # The server's own name for the tool, prompt or resource.


class Unknown(RpcError):
    """What was asked for does not exist, as far as this caller may know."""

    def __init__(self, code: int, message: str, why: str = "", data: object = None) -> None:
        super().__init__(code, message, data)
        self.why = why or "it does not exist"  # For the audit, as are the next two.
        self.server = self.target = ""

    def about(self, server: str, target: str | None) -> "Unknown":
        self.server, self.target = server[:512], (target or "")[:256]
        return self


class Misaddressed(Exception):
    """The request names no device, or one that it cannot go to."""

    def __init__(self, server: str, target: str, reason: str, why: str = "") -> None:
        super().__init__(reason)
        self.server, self.target, self.why = server, target, why  # `why` is set for a denial.


def route(view: View, method: str, name: str, params: Fields) -> Destination:
    """Find the destination, and rewrite `params` as it expects them."""
    if method == "tools/call" or method == "prompts/get":
        found = _named(view, method, name, params)
        if found.name != name:
            params["name"] = raw(found.name)
    elif name:
        found = _resource(view, method, name)
        params["uri"] = raw(found.name)
    elif method == "completion/complete":
        found = _completion(view, params)
    elif view.outlook.server and (view.passes_tasks or not method.startswith("tasks/")):
        found = _reach(view, view.outlook.server, method, "", view.outlook.target)
    else:
        raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"Method not found: {method[:200]}")
    return found


def owner(view: View, destination: Destination, identity: str) -> str:
    """The process that serves a destination. Every node picks the same replica for an identity."""
    if not destination.shelf.hosted:
        return f"{view.settings.node_name}/connector"
    replicas = view.catalogue.hosted[destination.shelf.server]
    return next(iter(replicas)) if len(replicas) == 1 else _pick(replicas, identity)


def watcher(view: View, session: str) -> str:
    """The connector that keeps a session's subscriptions to devices. Every node picks the same."""
    connectors = {source for source in view.catalogue.members if source.endswith("/connector")}
    return _pick(connectors | {f"{view.settings.node_name}/connector"}, session)


def _pick(sources: Iterable[str], key: str) -> str:
    return max(sources, key=lambda source: hashlib.md5(f"{source}\0{key}".encode()).digest())


def _named(view: View, method: str, name: str, holder: Fields) -> Destination:
    """`holder` has the `arguments`, from which a device's target is taken."""
    server = view.outlook.server
    if server:
        own = name
    elif found := view.catalogue.route(name) or _unlisted(view, name):
        server, own = found
    else:
        raise _unknown(method, name)
    target = view.outlook.target
    if server not in view.catalogue.hosted:
        given = _take_target(holder)
        if view.by_argument:
            target = given
    return _reach(view, server, method, own, target, name)


def _take_target(holder: Fields) -> str | None:
    try:
        arguments = jsonrpc.decode_fields(holder["arguments"])
        encoded = arguments.pop(TARGET)
        holder["arguments"] = raw(arguments)
        target = jsonrpc.decode(encoded)
    except (KeyError, *jsonrpc.BAD_JSON):
        return None
    return target if isinstance(target, str) else None


def _unlisted(view: View, name: str) -> Route | None:
    """The plugins' form reaches a hosted server's tool even before that is listed."""
    server, _, own = name.partition(":")
    return Route(server, own) if own and server in view.catalogue.hosted else None


def _reach(
    view: View, server: str, method: str, name: str, target: str | None, spelling: str = ""
) -> Destination:
    spelling = spelling or name
    if server in view.catalogue.hosted:
        shelf = view.shelf(server)
        if shelf is None or not _allows(shelf.role, method, name):
            why = _why_not(view, server, shelf and shelf.role)
            raise _unknown(method, spelling, why).about(server, None)
        return Destination(shelf, "", name)
    if not view.admits_type(server):
        raise _unknown(method, spelling, _why_not(view, server, None)).about(server, target)
    device = view.catalogue.devices.get(server, {}).get(target or "")
    role = view.role_on(server, target, device.roles if device else ()) if target else None
    if device is None and server in dict(view.outlook.grant.roles or ()):
        role = None  # What its presence says of the caller's role is not known.
    allowed = role is not None and _allows(role, method, name)
    offer = device and view.catalogue.offers.get(device.listing)
    own = Shelf(server, offer, role, None) if offer and role and allowed else None
    if own and target and _has(own, method, name):
        return Destination(own, target, name)
    # What follows must not tell the caller more than its own lists do.
    shelf = view.shelf(server)
    if shelf is None or not (_allows(shelf.role, method, name) and _has(shelf, method, name)):
        why = "" if allowed or not target else _why_not(view, server, role)
        raise _unknown(method, spelling, why).about(server, target)
    if not target or not topics.is_id(target):
        where = _WHERE[view.settings.get_target_clientid_from]
        raise Misaddressed(server, "", f"The call does not name a device. {where}")
    if not allowed:
        reason = f"No device {target} of type {server} is available to you for this."
        raise Misaddressed(server, target, reason, _why_not(view, server, role))
    return Destination(shelf, target, name)  # The connector looks it up, or says what it lacks.


def _allows(role: Role, method: str, name: str) -> bool:
    if not role.allows_method(method):
        return False
    if method == "tools/call":
        return role.allows_tool(name)
    return not (name and method.startswith("resources/")) or role.allows_resource(name)


def _has(shelf: Shelf, method: str, name: str) -> bool:
    if method == "tools/call":
        return name in shelf.offer.tools
    return method != "prompts/get" or name in shelf.offer.prompts


def _why_not(view: View, server: str, role: Role | None) -> str:
    if not view.wants(server):
        return f"{server} is not among the caller's tool-types"
    if not view.outlook.grant.reaches(server):
        return f"{server} is outside the caller's server_name_filters"
    if role:
        return f"the role {role.name!r} on {server} does not allow it"
    if view.outlook.grant.roles is None:
        return "the device is outside the caller's targets"
    return f"the caller has no role that {server} defines, or the device is outside its targets"


def _unknown(method: str, name: str, why: str = "") -> Unknown:
    if not name:
        return Unknown(jsonrpc.DENIED, f"Not allowed: {method[:200]}", why)
    if method.startswith("resources/"):
        return Unknown(jsonrpc.RESOURCE_NOT_FOUND, "Resource not found", why, {"uri": name})
    kind = "tool" if method == "tools/call" else "prompt"
    return Unknown(jsonrpc.INVALID_PARAMS, f"Unknown {kind}: {name[:200]}", why)


def _resource(view: View, method: str, uri: str) -> Destination:
    server, target = view.outlook.server, view.outlook.target
    as_it_is = server and (server in view.catalogue.hosted or not view.by_argument)
    if not as_it_is and (parts := uris.split(uri)):
        return _reach(
            view, parts[0], method, parts[2], parts[1] if view.by_argument else target, uri
        )
    return _reach(view, server or _holder(view, method, uri), method, uri, target)


def holders(view: View, method: str, uri: str) -> list[Shelf]:
    """The hosted servers that a plain URI may belong to: those that list it, or could make it."""
    found = (
        [shelf for shelf in view.resource_servers if shelf.offer.has_uri(uri)]
        or [shelf for shelf in view.resource_servers if shelf.offer.could_make(uri)]
        or view.resource_servers
    )
    # One that the caller may not ask is neither a rival nor named. Alone, it explains the denial.
    return [shelf for shelf in found if _allows(shelf.role, method, uri)] or found[:1]


def _holder(view: View, method: str, uri: str) -> str:
    found = holders(view, method, uri)
    if len(found) == 1:
        return found[0].server
    error = _unknown(method, uri)
    if found:
        error.data["try"] = [uris.qualify(shelf.server, uri) for shelf in found]
    raise error


def _completion(view: View, params: Fields) -> Destination:
    """The caller must be allowed to use the prompt or template, and to complete."""
    reference = field(params, "ref", Fields) or {}
    if name := field(reference, "name", str):
        context = field(params, "context", Fields) or {}
        found = _named(view, "prompts/get", name, context)
        reference["name"] = raw(found.name)
        reference.pop("uri", None)  # It has not been checked.
        params |= {"context": raw(context)} if context else {}
    elif uri := field(reference, "uri", str):
        known = field(field(params, "context", Fields), "arguments", Fields)
        uri = (
            uri.replace(uris.DEVICE, field(known, "device", str) or "", 1)
            if uris.split(uri)
            else uri
        )
        found = _resource(view, "resources/read", uri)
        reference["uri"] = raw(found.name)
    else:
        raise RpcError(jsonrpc.INVALID_PARAMS, "params.ref must name a prompt or a resource")
    params["ref"] = raw(reference)
    return _reach(view, found.shelf.server, "completion/complete", "", found.target)
