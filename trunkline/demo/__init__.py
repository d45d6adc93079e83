"""Ready-made device types, and a stdio server, for trying Trunkline without hardware."""

import sys

from trunkline.demo.devices import lamp, thermostat

# A stdio server: its command, then its arguments.
NOTES_SERVER = (sys.executable, "-P", "-m", "trunkline.tools.host", "trunkline.demo.notes")

__all__ = ["NOTES_SERVER", "lamp", "thermostat"]
