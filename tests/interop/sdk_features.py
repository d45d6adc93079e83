"""The tools, prompts and resources that the conformance suite and the client matrix call for.

Each is written once. A `Turn` speaks whichever era the caller does.
"""

import asyncio
import json
from collections import defaultdict

import anyio
import mcp_types as types
from mcp.server.subscriptions import (
    InMemorySubscriptionBus,
    PromptsListChanged,
    ResourceUpdated,
    ToolsListChanged,
)
from mcp.shared.exceptions import MCPError

WATCHED = "test://watched-resource"
BYTES = "AAECAw=="
IMAGE = {"type": "image", "data": BYTES, "mimeType": "image/png"}
ROOTS = {"method": "roots/list", "params": {}}

tools, prompts, schemas = {}, {}, {}
bus = InMemorySubscriptionBus()
events = defaultdict(asyncio.Event)


def tool(function):
    tools[function.__name__] = function
    return function


def prompt(function):
    prompts[function.__name__] = function
    return function


def fixed(table, name, *content):
    async def give(turn, **_):
        return list(content)

    table[name] = give


def text(value):
    return {"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "Hi."}}


def form(message, **properties):
    """An elicitation. A property is a schema, or the name of a type."""
    spelt = {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()}
    schema = {"type": "object", "properties": spelt}
    params = {"message": message, "requestedSchema": schema}
    return {"method": "elicitation/create", "params": params}


def sample(question):
    params = {"messages": [{"role": "user", "content": text(question)}], "maxTokens": 100}
    return {"method": "sampling/createMessage", "params": params}


def asker(name, **questions):
    async def ask(turn, **_):
        return [text(await turn.ask(**questions))]

    tools[name] = ask


fixed(tools, "test_simple_text", text("Plain words."))
fixed(tools, "test_image_content", IMAGE)
fixed(tools, "test_audio_content", {"type": "audio", "data": BYTES, "mimeType": "audio/wav"})
fixed(tools, "test_embedded_resource", embedded("test://embedded-resource"))
fixed(tools, "test_multiple_content_types", text("Three kinds."), IMAGE, embedded("test://mixed"))
fixed(prompts, "test_simple_prompt", text("Say hello."))
fixed(prompts, "test_prompt_with_image", IMAGE, text("Describe it."))

NAME = form("Who are you?", name="string")
CHOICES = [{"const": "a", "title": "A"}, {"const": "b", "title": "B"}]
LETTERS = {"type": "string", "enum": ["a", "b"]}

asker("test_sampling", reply=sample("Say something."))
asker("test_missing_capability", reply=sample("Say something."))
asker("test_elicitation", user=form("Sign in.", username="string", email="string"))
asker("test_streaming_elicitation", who=NAME)
asker(
    "test_elicitation_sep1034_defaults",
    user=form(
        "Check these.",
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    ),
)
asker(
    "test_elicitation_sep1330_enums",
    user=form(
        "Choose.",
        untitledSingle=LETTERS,
        titledSingle={"type": "string", "oneOf": CHOICES},
        legacyEnum=LETTERS | {"enumNames": ["A", "B"]},
        untitledMulti={"type": "array", "items": LETTERS},
        titledMulti={"type": "array", "items": {"anyOf": CHOICES}},
    ),
)
asker("test_input_required_result_elicitation", user_name=NAME)
asker("test_input_required_result_sampling", reply=sample("Name a city."))
asker("test_input_required_result_list_roots", roots=ROOTS)
asker("test_input_required_result_request_state", confirm=form("Go on?", ok="boolean"))
asker("test_input_required_result_tampered_state", confirm=form("Go on?", ok="boolean"))
asker("test_input_required_result_multiple_inputs", who=NAME, reply=sample("Greet."), roots=ROOTS)


@tool
async def test_input_required_result_multi_round(turn):
    return [text(await turn.ask(first=NAME) | await turn.ask(second=form("Hue?", color="string")))]


@tool
async def test_input_required_result_capabilities(turn):
    possible = {"sampling": sample("Name a city."), "elicitation": NAME}
    return [text(await turn.ask(**{k: v for k, v in possible.items() if k in turn.capabilities}))]


@tool
async def test_error_handling(turn):
    return types.CallToolResult(content=[text("It went wrong, as asked.")], is_error=True)


@tool
async def test_tool_with_logging(turn):
    for line in "Tool execution started", "Tool processing data", "Tool execution completed":
        await turn.session.send_log_message("info", line, related_request_id=turn.id)
        await anyio.sleep(0.02)
    return [text("Logged.")]


tools["test_logging_tool"] = test_tool_with_logging


@tool
async def test_tool_with_progress(turn):
    for done in 0, 50, 100:
        await turn.session.report_progress(done, 100)
        await anyio.sleep(0.02)
    return [text("Done.")]


@tool
async def test_trigger_tool_change(turn):
    fixed(tools, f"extra_{len(tools)}", text("New."))
    await (
        bus.publish(ToolsListChanged()) if turn.modern else turn.session.send_tool_list_changed()
    )
    return [text("Added.")]


@tool
async def test_trigger_prompt_change(turn):
    fixed(prompts, f"extra_{len(prompts)}", text("New."))
    changed = bus.publish(PromptsListChanged()) if turn.modern else None
    await (changed or turn.session.send_prompt_list_changed())
    return [text("Added.")]


fixed(tools, "mirrored", text("Routed."))
schemas["mirrored"] = {
    "type": "object",
    "properties": {"region": {"type": "string", "x-mcp-header": "Region"}},
}


@prompt
async def test_prompt_with_arguments(turn, arg1, arg2):
    return [text(f"{arg1} and {arg2}")]


@prompt
async def test_prompt_with_embedded_resource(turn, resourceUri):
    return [embedded(resourceUri), text("Read it.")]


@prompt
async def test_input_required_result_prompt(turn):
    return [text(await turn.ask(topic=form("About what?", context="string")))]


RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "Still here."},
    "test://static-binary": {"mimeType": "image/png", "blob": BYTES},
    WATCHED: {"mimeType": "text/plain", "text": "Watched."},
}
TEMPLATE = "test://template/{id}/data"


def read(uri):
    before, after = TEMPLATE.split("{id}")
    if uri.startswith(before) and uri.endswith(after):
        return {"mimeType": "application/json", "text": json.dumps(uri[len(before) : -len(after)])}
    if uri not in RESOURCES:
        raise MCPError(types.INVALID_PARAMS, "Resource not found", {"uri": uri})
    return RESOURCES[uri]


# For the client matrix. `twin_internal` and `twin_grpc` have those that they can express.


@tool
async def add(turn, a, b):
    return [text(a + b)]


@tool
async def greet(turn, **_):
    return [text("Hello " + (await turn.ask(who=NAME))["who"]["content"]["name"])]


@tool
async def think(turn):
    return [text("Thought " + (await turn.ask(idea=sample("Think.")))["idea"]["content"]["text"])]


@tool
async def hang(turn, tag):
    events[f"{tag} started"].set()
    try:
        await anyio.sleep_forever()
    finally:
        events[f"{tag} cancelled"].set()


@tool
async def until(turn, event):
    await events[event].wait()
    return [text(event)]


@tool
async def touch(turn):
    if turn.modern:
        await bus.publish(ResourceUpdated(WATCHED))
    for session in turn.subscribers:
        await session.send_resource_updated(WATCHED)
    return [text("Touched.")]
