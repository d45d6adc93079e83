"""`trunkline connect`"""

import json
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from trunkline.cli.client.options import Choice, with_choice
from trunkline.cli.stdio import check_binding
from trunkline.config.running import current
from trunkline.core.names import TARGET

NAME = "trunkline"
TOKEN_FILE = "client.jwt"

_CLAUDE_DESKTOP = (
    "Add this to claude_desktop_config.json (Settings > Developer > Edit Config; on macOS it is "
    "in ~/Library/Application Support/Claude), then restart Claude Desktop."
)
_PLACES = {
    "claude-desktop": _CLAUDE_DESKTOP,
    "claude-code": "Run this in your project; add --scope user after `add` for all projects.",
    "cursor": "Add this to ~/.cursor/mcp.json, or to .cursor/mcp.json in a project.",
    "vscode": "Add this to .vscode/mcp.json, or run the command MCP: Open User Configuration.",
    "curl": "This lists the tools.",
}


@click.command("connect")
@click.argument("client", type=click.Choice(list(_PLACES), case_sensitive=False))
@partial(with_choice, files_exist=False)
@click.option("--stdio", is_flag=True, help="Go through `trunkline stdio`, even if HTTP would do.")
def command(client: str, choice: Choice, stdio: bool) -> None:
    """Print the snippet that connects a client. Where it goes is said on standard error.

    No snippet holds a token. Where one is needed, the client goes through `trunkline stdio`,
    which reads it from a file.

    \b
    Examples:
      trunkline connect claude-desktop
      trunkline connect vscode > .vscode/mcp.json
      trunkline connect cursor --url https://example.com/mcp --token-file ~/alice.jwt
    """
    notes = [_PLACES[client]]
    if not choice.url:
        notes += _fit_to_node(choice)
    if choice.token_file is None or choice.token_file.exists():
        check_binding(choice)
    if client == "curl":
        snippet = _curl(choice)
    elif stdio or client == "claude-desktop" or choice.token_file or choice.cafile:
        snippet = _FORMS[client]({"command": _program()[0], "args": _arguments(choice)})
    else:
        headers = {"headers": choice.headers()} if choice.headers() else {}
        snippet = _FORMS[client]({"url": _url(choice)} | headers)
    click.secho("\n".join(notes) + "\n", err=True, dim=True)
    click.echo(snippet)


def _fit_to_node(choice: Choice) -> list[str]:
    """Fill in what the local node needs of a client. Returns what the user has left to do."""
    settings = choice.settings = current(choice.path)
    notes = []
    if settings.auth_enabled and not choice.token_file:
        choice.token_file = settings.config_dir / TOKEN_FILE
    if choice.token_file and not choice.token_file.exists():
        file = shlex.quote(str(choice.token_file.absolute()))
        claim = ""
        if settings.get_target_clientid_from == "jwt_claims":
            claim = " --claim " + shlex.quote(f"{TARGET}={choice.target or 'DEVICE_ID'}")
        make = f"First make a token: (umask 077; trunkline token --ttl 30d{claim} > {file})"
        notes.append(
            f"First save a token of your issuer's as {file}" if settings.jwks_url else make
        )
    if settings.get_target_clientid_from == "http_headers" and not choice.target:
        notes.append("This gateway takes the device from a header: to call one, add --target ID.")
    if settings.listener.scheme == "https" and not settings.public_url:
        choice.cafile = choice.cafile or settings.certfile
    return notes


def _url(choice: Choice) -> str:
    return choice.endpoint(choice.settings.endpoint_url if choice.settings else choice.url or "")


def _program() -> list[str]:
    """Clients start it from another folder, and with their own PATH."""
    script = Path(sys.executable).with_name(NAME)
    return [str(script)] if script.exists() else [sys.executable, "-P", "-m", NAME]


def _arguments(choice: Choice) -> list[str]:
    file = choice.settings and choice.settings.config_file
    url = choice.settings.local_url if choice.settings else choice.url
    options = [
        ("-c", file) if file else ("--url", url),
        ("--token-file", choice.token_file and choice.token_file.absolute()),
        ("--cafile", choice.cafile and not file and choice.cafile.absolute()),
        ("--server", choice.server),
        ("--target", choice.target),
        *(("--type", name) for name in choice.types),
    ]
    return [*_program()[1:], "stdio", *(str(word) for pair in options if pair[1] for word in pair)]


def _servers(key: str, entry: dict[str, Any]) -> str:
    return json.dumps({key: {NAME: entry}}, indent=2, ensure_ascii=False)


def _vscode(entry: dict[str, Any]) -> str:
    return _servers("servers", {"type": "http" if "url" in entry else "stdio"} | entry)


def _claude_code(entry: dict[str, Any]) -> str:
    if "url" in entry:
        words = ["http", NAME, entry["url"]]
        for name, value in entry.get("headers", {}).items():
            words += ["--header", f"{name}: {value}"]
    else:
        words = ["stdio", NAME, "--", entry["command"], *entry["args"]]
    return shlex.join(["claude", "mcp", "add", "--transport", *words])


def _curl(choice: Choice) -> str:
    headers = {"Content-Type": "application/json", "Accept": "application/json"} | choice.headers()
    parts = [f"curl -sS {shlex.quote(_url(choice))}"]
    if choice.cafile:
        parts.append(f"--cacert {shlex.quote(str(choice.cafile.absolute()))}")
    parts += [f"-H {shlex.quote(f'{name}: {value}')}" for name, value in headers.items()]
    parts.append("""-d '{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}'""")
    if choice.token_file:  # By way of a pipe, so that it is in no process's arguments.
        file = shlex.quote(str(choice.token_file.absolute()))
        parts[0] = f"sed 's/^/Authorization: Bearer /' {file} | {parts[0]} -H @-"
    return " \\\n  ".join(parts)


_FORMS: dict[str, Callable[[dict[str, Any]], str]] = {
    "claude-desktop": partial(_servers, "mcpServers"),
    "claude-code": _claude_code,
    "cursor": partial(_servers, "mcpServers"),
    "vscode": _vscode,
}
