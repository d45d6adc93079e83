"""`trunkline restart NAME`"""

import click

from trunkline.cli.common import NOT_RUNNING, Failure, complete_process, progress, with_settings
from trunkline.core.settings import Settings
from trunkline.mesh.home import Home
from trunkline.services import control


@click.command("restart")
@click.argument("name", shell_complete=complete_process)
@with_settings
def command(name: str, settings: Settings) -> None:
    """Restart one process. It finishes its calls first; the others go on.

    \b
    Examples:
      trunkline restart upstream-weather
      trunkline restart http-0
    """
    if name not in settings.processes:
        raise Failure(f"there is no process {name}; there are {', '.join(settings.processes)}", 2)
    home = Home(settings)
    if not any(home.record(each).pid for each in ("run", *settings.processes)):
        raise Failure(NOT_RUNNING)
    with progress(f"Waiting for {name} to finish its calls and start again"):
        control.restart(settings, [name])
    click.echo(f"restarted {name} (pid {home.record(name).pid})")
