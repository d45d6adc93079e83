"""`trunkline stdio`"""

import os
import signal
from contextlib import suppress

import click

from trunkline.cli.client.bridge import Bridge
from trunkline.cli.client.gateway import MAX_MESSAGE, READ_SIZE
from trunkline.cli.client.options import Choice, with_choice
from trunkline.cli.common import Failure
from trunkline.core.lines import Lines


@click.command("stdio")
@with_choice
@click.option(
    "--wait",
    type=click.FloatRange(0, 3600),
    default=10,
    metavar="SECONDS",
    help="How long a request waits for a gateway that is down.  [default: 10]",
)
def command(choice: Choice, wait: float) -> None:
    """Serve a stdio-only client from a running gateway.

    The client starts this command; `trunkline connect claude-desktop` prints the snippet. The
    gateway may start later, or restart. No call is ever sent twice.

    \b
    Examples:
      trunkline stdio -c /home/me/trunkline.conf
      trunkline stdio --url https://example.com/mcp --token-file /home/me/my.jwt
    """
    gateway = choice.gateway()
    check_binding(choice)
    bridge, lines = Bridge(gateway, wait), Lines(MAX_MESSAGE)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while chunk := os.read(0, READ_SIZE):
            for line in lines.feed(chunk):
                bridge.take(line)
        bridge.take(lines.feed(b"\n")[0])
        bridge.drain()
    with suppress(KeyboardInterrupt):
        bridge.close()
    os._exit(0)  # Threads may be waiting on streams.


def check_binding(choice: Choice) -> None:
    """Refuse an option that would seem to confine the client, and would not."""
    choice.check_target()
    if settings := choice.settings:
        if choice.target and settings.get_target_clientid_from == "tool_params":
            cause = "with get_target_clientid_from = tool_params, each call names its own device"
            raise Failure(f"--target has no effect here: {cause}", 2)
        if choice.types and choice.token_file and settings.get_tool_types_from == "jwt_claims":
            raise Failure("--type has no effect here: the token's tool-types claim decides", 2)
