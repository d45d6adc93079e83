"""Other MCP gateways: how each is installed, and its fastest configuration, with logging off."""

import secrets
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.load.work import CallError
from benchmarks.programs import ROOT, Program, echo_command

CACHE = ROOT / ".cache" / "peers"
NODE_MAJOR = 24  # The Node peers are twice as fast on it as on Node 20.

SUPERGATEWAY, NPM_PROXY = "supergateway", "npm mcp-proxy"
CONTEXTFORGE, PYPI_PROXY, FASTMCP = "ContextForge", "PyPI mcp-proxy", "fastmcp"
PACKAGES = {
    SUPERGATEWAY: "supergateway@4.0.0",
    NPM_PROXY: "mcp-proxy@6.11.8",
    CONTEXTFORGE: "mcp-contextforge-gateway==1.0.7",
    PYPI_PROXY: "mcp-proxy==0.13.0",
    FASTMCP: "fastmcp==4.2.12",
}

# supergateway has no option for its address, and would listen on every interface.
_LOOPBACK_ONLY = """data:text/javascript,import net from "node:net";
const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (port, ...rest) {
  return listen.call(this, port, "127.0.0.1", ...rest);
};"""

# A connected client is fastmcp's way to keep one upstream session for all requests.
_FASTMCP_PROXY = """
import sys, uvloop
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy

async def main(port, target, *arguments):
    async with Client(StdioTransport(target, list(arguments)) if arguments else target) as client:
        await create_proxy(client).run_http_async(
            host="127.0.0.1", port=int(port), show_banner=False, log_level="critical",
            json_response=True, uvicorn_config={"access_log": False},
        )

uvloop.run(main(*sys.argv[1:]))
"""


def node_version() -> str:
    try:
        return subprocess.run(["node", "-v"], capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""


def installed(name: str) -> Path:
    """The peer's folder. It is fetched the first time that a row needs it."""
    package = PACKAGES[name]
    folder = CACHE / name.lower().replace(" ", "-")
    if "@" in package and int(node_version().lstrip("v").partition(".")[0] or 0) < NODE_MAJOR:
        raise CallError(f"{name} needs Node {NODE_MAJOR} or later first on PATH")
    stamp = folder / f"installed {package}"
    if not stamp.exists():
        print(f"Installing {package} into {folder}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        if "@" in package:
            options = "--save-exact --ignore-scripts --no-audit --no-fund --no-update-notifier"
            steps = [["npm", "install", "--prefix", str(folder), *options.split(), package]]
        else:  # httptools and uvloop are uvicorn's optional accelerators.
            pip = [str(folder / "bin/python"), "-m", "pip", "--disable-pip-version-check"]
            install = [*pip, "install", "--quiet", package, "httptools", "uvloop"]
            steps = [[sys.executable, "-m", "venv", str(folder)], install]
        for step in steps:
            subprocess.run(step, stdout=sys.stderr, check=True)
        stamp.touch()
    return folder


class Peer(Program):
    """Serves the echo server at /mcp, or with `sse` at /sse. Only fastmcp can take a `url`."""

    def __init__(self, name: str, tools: int = 1, sse: bool = False, url: str = "") -> None:
        folder = installed(name)
        super().__init__(name)
        upstream, port = [url] if url else echo_command(tools), str(self.port)
        python, address = str(folder / "bin/python"), ["--host", "127.0.0.1", "--port", port]
        modules = folder / "node_modules"
        command = {
            SUPERGATEWAY: [
                *("node", "--import", _LOOPBACK_ONLY, f"{modules}/supergateway/dist/index.js"),
                *("--stdio", f"exec {shlex.join(upstream)}", "--port", port, "--logLevel", "none"),
                *(["--outputTransport"] + (["sse"] if sse else ["streamableHttp", "--stateful"])),
            ],
            NPM_PROXY: [
                *("node", f"{modules}/mcp-proxy/dist/bin/mcp-proxy.mjs", *address),
                *("--server", "sse" if sse else "stream", "--no-eventStore", "--", *upstream),
            ],
            CONTEXTFORGE: [  # Its `translate` bridge, which is far faster than the full gateway.
                *(python, "-m", "mcpgateway.translate", "--stdio", shlex.join(upstream), *address),
                *("--expose-streamable-http", "--logLevel", "critical"),
            ],
            PYPI_PROXY: [
                *(python, "-m", "mcp_proxy", *address, "--log-level", "CRITICAL", "--", *upstream)
            ],
            FASTMCP: [python, "-c", _FASTMCP_PROXY, port, *upstream],
        }[name]
        self.spawn(command, _environment())


def _environment() -> dict[str, str]:
    return {
        "NODE_ENV": "production",
        "FASTMCP_CHECK_FOR_UPDATES": "off",
        "FASTMCP_TELEMETRY_MODE": "off",
        "FASTMCP_LOG_ENABLED": "false",
        "OTEL_ENABLE_OBSERVABILITY": "false",
        "CACHE_TYPE": "memory",
        "LOG_LEVEL": "CRITICAL",
        "DATABASE_URL": "sqlite:///:memory:",
        # ContextForge will not start without secrets.
        "JWT_SECRET_KEY": secrets.token_urlsafe(48),
        "AUTH_ENCRYPTION_SECRET": secrets.token_urlsafe(48),
    }
