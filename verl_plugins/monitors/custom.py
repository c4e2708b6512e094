"""Monitors of the user's own."""

from collections.abc import Mapping
from typing import Protocol

from .window import Data, Finding


class Monitor(Protocol):
    """Answers: given the run so far, is something wrong?"""

    def check(self, step: int, metrics: Data) -> str | None:
        """Comes after every step, with its metrics. Returns what is wrong, or None."""


class CustomMonitors:
    """Keeps each monitor's first finding. These are saved, since `ballast doctor` runs none of the user's code."""

    def __init__(self, monitors: Mapping[str, Monitor]) -> None:
        self._monitors = monitors
        self.found: dict[str, tuple[int, str]] = {}  # the step and the message, by monitor

    def observe(self, step: int, metrics: Data) -> list[Finding]:
        messages = {name: monitor.check(step, metrics) for name, monitor in self._monitors.items()}
        new = {name: (step, str(message)) for name, message in messages.items() if message and name not in self.found}
        self.found |= new
        return as_findings(new)


def as_findings(found: Mapping[str, tuple[int, str]]) -> list[Finding]:
    return [
        Finding(name, step, step, message.rstrip("."), f"see ballast.monitors.custom.{name}")
        for name, (step, message) in found.items()
    ]
