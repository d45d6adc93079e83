"""Settings of the hosted servers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trunkline.core.settings.kinds import Duration, Secret
from trunkline.core.settings.node import NodeSettings


@dataclass(frozen=True, kw_only=True)
class Upstream:
    """What every kind of hosted server has."""

    enable: bool = True
    server_name: str = ""  # The loader's default is the block's key.
    server_desc: str = ""
    alias: str | None = None
    rbac: dict[str, Any] | None = None
    isolation: Literal["identity", "shared", "session"] = "identity"
    start_timeout: Duration = 120.0
    call_timeout: Duration | None = None
    idle_timeout: Duration = 600.0
    max_instances: int = 32


@dataclass(frozen=True, kw_only=True)
class StdioServer(Upstream):
    command: str
    args: tuple[str, ...] = ()
    env: dict[str, Secret] = field(default_factory=dict)
    cwd: Path | None = None


@dataclass(frozen=True, kw_only=True)
class HttpServer(Upstream):
    url: Secret
    headers: dict[str, Secret] = field(default_factory=dict)
    transport: Literal["auto", "http", "sse"] = "auto"
    verify: bool = True
    cafile: Path | None = None


@dataclass(frozen=True, kw_only=True)
class InternalServer(Upstream):
    module: str


@dataclass(frozen=True, kw_only=True)
class GrpcServer(Upstream):
    target: str


@dataclass(frozen=True, kw_only=True)
class ToolModules(Upstream):
    """The custom tools: one worker for all of `tool_modules`."""

    modules: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class UpstreamSettings(NodeSettings):
    stdio_servers: dict[str, StdioServer] = field(default_factory=dict)
    http_servers: dict[str, HttpServer] = field(default_factory=dict)
    internal_servers: dict[str, InternalServer] = field(default_factory=dict)
    grpc_servers: dict[str, GrpcServer] = field(default_factory=dict)
    mcp_servers_file: Path | None = None  # The loader merges its entries into the tables above.
    tool_modules: tuple[str, ...] = ()  # The loader adds the mcp_bridge_tools_*.py beside the file.
    publish_topics: tuple[str, ...] = ()

    @property
    def upstreams(self) -> dict[str, Upstream]:
        """The enabled upstreams by key. Each runs as the process `upstream-KEY`."""
        tables = self.stdio_servers, self.http_servers, self.internal_servers, self.grpc_servers
        found: dict[str, Upstream] = {
            key: server for table in tables for key, server in table.items() if server.enable
        }
        if self.tool_modules:
            found["tools"] = ToolModules(modules=self.tool_modules)
        return found

    def check(self) -> None:
        pass
