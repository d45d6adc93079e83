"""One cell of the client matrix, with the official Python SDK."""

import asyncio
from contextlib import AsyncExitStack
from unittest.mock import patch

import httpx2
import mcp_types as types
from mcp import Client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client


async def run(url, revision, headers, prefix, tag, steps):
    """What it saw, by step."""
    modern, updates = revision >= "2026", asyncio.Queue()

    async def on_message(message):
        if isinstance(message, types.ResourceUpdatedNotification):
            updates.put_nowait(message.params)

    async with AsyncExitStack() as stack:
        if revision == "2024-11-05":
            transport = sse_client(url, headers)
        else:
            http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=60))
            transport = streamable_http_client(url, http_client=http)
        client = Client(
            transport,
            mode="auto" if modern else "legacy",
            sampling_callback=sample,
            elicitation_callback=elicit if "elicitation" in steps else None,
            message_handler=on_message,
        )
        # The SDK speaks every revision, but has no option to offer an older one.
        with patch("mcp.client.session.LATEST_HANDSHAKE_VERSION", min(revision, "2025-11-25")):
            await stack.enter_async_context(client)
        cell = Steps(client, prefix, tag, None if modern else updates)
        seen = {step: await getattr(cell, step)() for step in steps}
        return seen | {"revision": client.protocol_version}


async def sample(context, params):
    content = types.TextContent(text=f"about {params.messages[0].content.text}")
    return types.CreateMessageResult(role="assistant", model="none", content=content)


async def elicit(context, params):
    return types.ElicitResult(action="accept", content={"name": f"after {params.message}"})


class Steps:
    def __init__(self, client, prefix, tag, updates):
        self._client, self._prefix, self._tag, self._updates = client, prefix, tag, updates

    async def _call(self, name, on_progress=None, **arguments):
        result = await self._client.call_tool(self._prefix + name, arguments, None, on_progress)
        return "".join(block.text for block in result.content)

    async def _watched(self):
        listed = (await self._client.list_resources()).resources
        return next(each.uri for each in listed if each.uri.endswith("watched-resource"))

    async def list(self):
        return f"{self._prefix}add" in [t.name for t in (await self._client.list_tools()).tools]

    async def call(self):
        return await self._call("add", a=2, b=3)

    async def elicitation(self):
        return await self._call("greet")

    async def sampling(self):
        return await self._call("think")

    async def resources(self):
        return (await self._client.read_resource(await self._watched())).contents[0].text

    async def prompts(self):
        name = f"{self._prefix}test_prompt_with_arguments"
        assert name in [prompt.name for prompt in (await self._client.list_prompts()).prompts]
        prompt = await self._client.get_prompt(name, {"arg1": "salt", "arg2": "pepper"})
        return prompt.messages[0].content.text

    async def progress(self):
        seen = []

        async def on_progress(done, total, message):
            seen.append(done)

        await self._call("test_tool_with_progress", on_progress)
        return seen

    async def subscriptions(self):
        uri = await self._watched()
        if self._updates:
            await self._client.subscribe_resource(uri)
            await self._call("touch")
            return (await self._updates.get()).uri == uri
        async with self._client.listen(resource_subscriptions=[uri]) as updates:
            await self._call("touch")
            return (await anext(updates)).uri == uri

    async def cancellation(self):
        hanging = asyncio.create_task(self._call("hang", tag=self._tag))
        await self._call("until", event=f"{self._tag} started")
        hanging.cancel()
        event = f"{self._tag} cancelled"
        return await self._call("until", event=event) == event
