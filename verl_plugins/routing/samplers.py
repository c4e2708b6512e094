"""Task samplers, which can take the place of the router's own choice of tasks."""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from verl_plugins.routing.catalog import Catalog, Draw, Task
from verl_plugins.routing.group import Group

HARD_UP_TO = 0.25  # of a group's mean reward
NORMAL_UP_TO = 0.75
EASY_OR_HARD_WEIGHT = 0.2


class TaskSampler(Protocol):
    """Chooses the next tasks, and the number of rollouts of each."""

    def draw(self, tasks: Catalog, count: int) -> list[Draw]:
        """Returns at most `count` draws. A step may ask several times, until enough groups train."""

    def observe(self, task: Task, group: Group) -> None:
        """Is shown every finished group, whether it trains or not."""


class InOrder:
    """Takes the tasks' positions from an endless iterator, such as verl's own order."""

    def __init__(self, positions: Iterator[int]) -> None:
        self._positions = positions

    def draw(self, tasks: Catalog, count: int) -> list[Draw]:
        return [Draw(position) for position in itertools.islice(self._positions, count)]

    def observe(self, task: Task, group: Group) -> None:
        """The order does not depend on rewards."""


class DifficultyPools:
    """Draws a task less often while its latest group was easy or hard, as prime-rl does."""

    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)
        self._weights: dict[str, float] = {}

    def draw(self, tasks: Catalog, count: int) -> list[Draw]:
        weights = np.array([self._weights.get(name, 1.0) for name in tasks.ids])
        chosen = self._rng.choice(len(tasks), min(count, len(tasks)), replace=False, p=weights / weights.sum())
        return [Draw(int(position)) for position in chosen]

    def observe(self, task: Task, group: Group) -> None:
        if group.scored:
            is_normal = HARD_UP_TO < group.mean <= NORMAL_UP_TO
            self._weights[task.id] = 1.0 if is_normal else EASY_OR_HARD_WEIGHT

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._weights, "rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._weights = dict(state["weights"])
        self._rng.bit_generator.state = state["rng"]
