"""Serves `sdk_features` with the official Python SDK: `stdio`, `http PORT` or `mqtt PORT ID...`."""

import asyncio
import hmac
import json
import sys
import warnings

import anyio
import mcp_types as types
import sdk_features as features
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import ListenHandler
from mcp.shared.exceptions import MCPError

warnings.simplefilter("ignore")  # Logging, sampling and roots are deprecated, and under test.

NEEDS = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}
subscribers = {}  # The legacy sessions that watch the resource, by connection.


class InputNeeded(Exception):
    pass


class Turn:
    """One request to a tool or a prompt."""

    def __init__(self, context, params):
        self.session, self.id = context.session, context.request_id
        self.modern = context.protocol_version >= "2026"
        declared = self.session.client_capabilities
        self.capabilities = declared.model_dump(exclude_none=True) if declared else {}
        own = subscribers.get(id(self.session._connection))
        self.subscribers = [own] if own else []
        given = {k: dump(v) for k, v in (params.input_responses or {}).items()}
        self._answers = given | unseal(params.request_state)

    async def ask(self, **questions):
        """The answers, by the questions' names."""
        if not self.modern:
            return await self._send(questions)
        if missing := {k: v for k, v in questions.items() if k not in self._answers}:
            needed = {NEEDS[question["method"]] for question in missing.values()}
            if lacking := needed - self.capabilities.keys():
                data = {"requiredCapabilities": {name: {} for name in lacking}}
                raise MCPError(-32021, "The client lacks a capability", data)
            result = {"inputRequests": missing, "requestState": seal(self._answers)}
            raise InputNeeded(types.InputRequiredResult.model_validate(result))
        return {key: self._answers[key] for key in questions}

    async def _send(self, questions):
        """All at once. It does without those that are refused, unless all are."""
        asked = (self._request(name, **question) for name, question in questions.items())
        replies = await asyncio.gather(*asked, return_exceptions=True)
        answers = {k: r for k, r in zip(questions, replies, strict=True) if isinstance(r, dict)}
        if not answers:
            raise MCPError(types.INTERNAL_ERROR, f"No input: {replies[0]}")
        return answers

    async def _request(self, name, method, params):
        """A question's name is its request id, unless an open question has that already."""
        send = self.session._request_outbound.send_raw_request
        try:
            return await send(method, params, {"request_id": name})
        except ValueError:
            return await send(method, params)


def dump(model):
    return model.model_dump(by_alias=True, mode="json", exclude_none=True)


def seal(answers):
    body = json.dumps(answers)
    return f"{body} {hmac.digest(b'fixture', body.encode(), 'sha256').hex()}"


def unseal(state):
    answers = json.loads(state.rpartition(" ")[0]) if state else {}
    if state and seal(answers) != state:
        raise MCPError(types.INVALID_PARAMS, "The requestState has been altered")
    return answers


async def run(table, context, params, wrap):
    if params.name not in table:
        raise MCPError(types.INVALID_PARAMS, f"Unknown: {params.name}")
    try:
        content = await table[params.name](Turn(context, params), **(params.arguments or {}))
    except InputNeeded as needed:
        return needed.args[0]
    return wrap(content) if isinstance(content, list) else content


async def call_tool(context, params):
    return await run(features.tools, context, params, lambda c: types.CallToolResult(content=c))


async def get_prompt(context, params):
    def wrap(blocks):
        return types.GetPromptResult(messages=[{"role": "user", "content": b} for b in blocks])

    return await run(features.prompts, context, params, wrap)


async def list_tools(context, params):
    tools = [
        types.Tool(name=n, description=n, input_schema=features.schemas.get(n, {"type": "object"}))
        for n in features.tools
    ]
    return types.ListToolsResult(tools=tools)


async def list_prompts(context, params):
    prompts = [types.Prompt(name=name, description=name) for name in features.prompts]
    return types.ListPromptsResult(prompts=prompts)


async def list_resources(context, params):
    resources = [types.Resource(uri=uri, name=uri, description=uri) for uri in features.RESOURCES]
    return types.ListResourcesResult(resources=resources)


async def list_templates(context, params):
    template = types.ResourceTemplate(uri_template=features.TEMPLATE, name="data")
    return types.ListResourceTemplatesResult(resource_templates=[template])


async def read_resource(context, params):
    return types.ReadResourceResult(contents=[{"uri": params.uri} | features.read(params.uri)])


async def subscribe(context, params):
    subscribers[id(context.session._connection)] = context.session
    return types.EmptyResult()


async def unsubscribe(context, params):
    subscribers.pop(id(context.session._connection), None)
    return types.EmptyResult()


async def set_level(context, params):
    return types.EmptyResult()


async def complete(context, params):
    return types.CompleteResult(completion=types.Completion(values=[params.argument.value + "t"]))


class Fixture(Server):
    def create_initialization_options(self, *_, **__):
        return super().create_initialization_options(NotificationOptions(True, True, True))

    async def serve(self, streams):
        await self.run(*streams, self.create_initialization_options())


server = Fixture(
    "fixture",
    version="1",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_list_prompts=list_prompts,
    on_get_prompt=get_prompt,
    on_list_resources=list_resources,
    on_list_resource_templates=list_templates,
    on_read_resource=read_resource,
    on_subscribe_resource=subscribe,
    on_unsubscribe_resource=unsubscribe,
    on_subscriptions_listen=ListenHandler(features.bus),
    on_set_logging_level=set_level,
    on_completion=complete,
)


async def stdio():
    async with stdio_server() as streams:
        await server.serve(streams)


async def http(port):
    """Streamable HTTP at /mcp, and the 2024-11-05 transport at /sse."""
    import uvicorn
    from mcp.server.sse import SseServerTransport

    streamable, sse = server.streamable_http_app(), SseServerTransport("/messages/")

    async def app(scope, receive, send):
        if scope.get("path") == "/sse":
            async with sse.connect_sse(scope, receive, send) as streams:
                await server.serve(streams)
        elif scope.get("path") == "/messages/":
            await sse.handle_post_message(scope, receive, send)
        else:
            await streamable(scope, receive, send)

    await uvicorn.Server(uvicorn.Config(app, port=int(port), log_level="warning")).serve()


async def mqtt(port, *ids):
    from sdk_device import Device

    await asyncio.gather(*(Device(id, "device", server.serve).run(int(port)) for id in ids))


if __name__ == "__main__":
    anyio.run({"stdio": stdio, "http": http, "mqtt": mqtt}[sys.argv[1]], *sys.argv[2:])
