"""An MCP gateway for fleets of MQTT devices."""

__version__ = "0.1.0"
