"""Reasons not to pay for the rest of a training episode."""

from ..sandbox import Sandbox, Ticket
from ..verifiers.conversation import BESIDE_CALL
from ..verifiers.guardrails import UnlistedWrite, WriteBefore, WriteOutside

IRREVOCABLE = (WriteBefore, WriteOutside, UnlistedWrite)  # they read the log, and no later call undoes them


def is_doomed(sandbox: Sandbox, ticket: Ticket) -> bool:
    """A guardrail has capped the reward at 0 for good."""
    rails = [rail for rail in ticket.rubric.guardrails if isinstance(rail, IRREVOCABLE) and rail.cap == 0]
    attempt = sandbox.attempt()
    return any(rail.tripped(attempt, {}) for rail in rails)


def wasted_calls(sandbox: Sandbox) -> int:
    """Those that failed, or that had been made before with the same result."""
    log = [logged for logged in sandbox.log if not (logged.ok and logged.arguments.get(BESIDE_CALL))]
    seen = [(logged.name, logged.arguments, logged.result) for logged in log]
    return sum(not logged.ok or (not logged.wrote and seen[place] in seen[:place]) for place, logged in enumerate(log))
