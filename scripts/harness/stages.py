"""Runs long commands in turn behind one progress bar, and skips those that have finished before."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn

from harness.runs import kill_tree

LOG_TAIL_LINES = 30
PRIOR_S = 120.0  # the estimate counts the stages' own costs as this much evidence


class StageFailed(Exception):
    """A command exited with an error. The message holds the end of its log."""


@dataclass(frozen=True)
class Stage:
    """A command that resumes by itself. What it prints goes to `result` if that is JSON, and otherwise to its log."""

    name: str
    command: Sequence[str]
    result: Path  # exists once the command has succeeded
    cost: float  # roughly, in seconds
    pattern: str  # finds in the log how much is done, and of how much unless `total` says
    total: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    measure: Callable[[], float] | None = None  # the share done, in place of `pattern`. At 1, the command is ended

    @property
    def is_done(self) -> bool:
        return self.result.exists()

    @property
    def log(self) -> Path:
        return self.result.with_suffix(".log")

    def share_done(self) -> float:
        if self.measure:
            return min(self.measure(), 1.0)
        text = self.log.read_text(errors="replace") if self.log.exists() else ""
        if not (found := list(re.finditer(self.pattern, text))):
            return 0.0
        return int(found[-1][1]) / (self.total or int(found[-1][2]))

    def run(self, tick: Callable[[], None]) -> None:
        self.result.parent.mkdir(parents=True, exist_ok=True)
        partial = self.result.with_suffix(".partial")
        with self.log.open("a") as log, partial.open("w") as result:
            out = result if self.result.suffix == ".json" else log
            environment = {**os.environ, "PYTHONUNBUFFERED": "1", **self.environment}
            with subprocess.Popen(self.command, stdout=out, stderr=log, env=environment) as process:
                while process.poll() is None and not self._has_had_enough():
                    tick()
                    time.sleep(2)
                if process.poll() is None:
                    kill_tree(process.pid)
        if process.returncode and not self._has_had_enough():
            tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:])
            raise StageFailed(f"{tail}\n{self.name} failed: see {self.log}")
        partial.replace(self.result)

    def _has_had_enough(self) -> bool:
        return self.measure is not None and self.measure() >= 1


def run_stages(stages: Sequence[Stage], console: Console) -> None:
    def done() -> float:
        return sum(stage.cost * (1.0 if stage.is_done else stage.share_done()) for stage in stages)

    total, first, start = sum(stage.cost for stage in stages), done(), time.monotonic()
    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), "{task.fields[left]}")
    with Progress(*columns, console=console, refresh_per_second=0.5, transient=True) as progress:
        bar = progress.add_task("starting", total=total, left="")

        def tick() -> None:
            now = done()
            pace = (time.monotonic() - start + PRIOR_S) / (max(now - first, 0) + PRIOR_S)
            progress.update(bar, completed=now, left=f"about {timedelta(seconds=round(pace * (total - now)))} left")

        for stage in (stage for stage in stages if not stage.is_done):
            progress.update(bar, description=stage.name)
            tick()
            console.print(f"{stage.name}: {progress.tasks[0].fields['left']} in all; the log is {stage.log}")
            stage.run(tick)
