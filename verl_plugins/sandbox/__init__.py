"""The public API for writing a domain: tools over private state, tickets and a customer."""

from ..errors import Outage, ToolError
from .domain import Backend, Domain
from .environment import Environment
from .sandbox import Sandbox
from .state import State
from .ticket import CustomerScript, Ticket
from .tools import Final, Tool, tool
from .wording import Wording

__all__ = [
    "Backend",
    "CustomerScript",
    "Domain",
    "Environment",
    "Final",
    "Outage",
    "Sandbox",
    "State",
    "Ticket",
    "Tool",
    "ToolError",
    "Wording",
    "tool",
]
