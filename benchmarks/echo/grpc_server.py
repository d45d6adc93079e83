"""The echo server on gRPC. Its argument is the port."""

import asyncio
import sys
from typing import Any

import grpc
from mcp_grpc_transport_proto import mcp_messages_pb2 as pb  # type: ignore[import-untyped]

from benchmarks.echo.stdio import ECHO_SCHEMA


async def list_tools(_: bytes, __: Any) -> bytes:
    response = pb.ListToolsResponse()
    response.tools.add(name="echo").input_schema.update(ECHO_SCHEMA)
    return bytes(response.SerializeToString())


async def call_tool(request: bytes, _: Any) -> bytes:
    arguments = pb.CallToolRequest.FromString(request).request.arguments
    response = pb.CallToolResponse()
    response.content.add().text.text = arguments.fields["text"].string_value
    return bytes(response.SerializeToString())


async def serve(port: int) -> None:
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "ListTools": grpc.unary_unary_rpc_method_handler(list_tools),
        "CallTool": grpc.unary_unary_rpc_method_handler(call_tool),
    }
    service = grpc.method_handlers_generic_handler("model_context_protocol.Mcp", handlers)
    server = grpc.aio.server(handlers=[service])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    print("ready", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
