"""Write tools, resources and prompts as Python functions."""

from trunkline.tools.context import Context, Refused
from trunkline.tools.declare import ToolType
from trunkline.tools.modules import LoadError, load_module

__all__ = ["Context", "LoadError", "Refused", "ToolType", "load_module"]
