"""Group filters, which can take the place of the routing table's choice of groups."""

from collections.abc import Sequence
from typing import Protocol

from .catalog import Task
from .group import Group


class GroupFilter(Protocol):
    """Answers: does this finished group train? It is asked only of groups with at least two scorable rollouts."""

    def trains(self, task: Task, group: Group) -> bool | Sequence[int]:
        """Yes or no; or the places in `group.scored` of the rollouts that train, at least two."""


class KeepAll:
    """Trains on every group, as stock GRPO does."""

    def trains(self, task: Task, group: Group) -> bool:
        return True


class RewardsDiffer:
    """DAPO's filter: a group trains unless its rewards are all the same."""

    def trains(self, task: Task, group: Group) -> bool:
        return min(group.scored) < max(group.scored)


class BestAndWorst:
    """Trains on `count` rollouts of a group, half from each end. They hold most of its contrast."""

    def __init__(self, count: int) -> None:
        self._count = count

    def trains(self, task: Task, group: Group) -> list[int]:
        ranked = sorted(range(len(group.scored)), key=group.scored.__getitem__)
        worst = self._count - self._count // 2
        return sorted({*ranked[:worst], *ranked[worst - self._count :]})
