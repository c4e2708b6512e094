"""The tasks that can be drawn now, pooled by kind and by what their last group showed."""

import random
from array import array
from enum import IntEnum

import numpy as np
from sortedcontainers import SortedList

MEMORY = 0.96  # per group: the policy moves, so old outcomes fade
PRIOR_GROUPS = 2.0  # how many groups' worth a pool leans on its kind's history


class LastOutcome(IntEnum):
    """What became of a task's last group. The numbers are stored in checkpoints."""

    NEW = 0
    TRAINED = 1
    STAGED = 2
    RESTED = 3  # it is back from a rest


class Pools:
    """Has a pool for each kind and last outcome. Arrays are [kinds, outcomes].

    Members are kept sorted, so that a resumed run draws the same tasks as an unbroken one.
    """

    def __init__(self, tasks: int, kinds: int) -> None:
        self.members = [SortedList() for _ in range(kinds * len(LastOutcome))]
        self.pool_of = array("i", [-1]) * tasks
        # Fading counts, by pool: of all groups, of those that trained, and of those that neither trained nor succeeded.
        self.groups = [0.0] * len(self.members)
        self.trained = [0.0] * len(self.members)
        self.failed = [0.0] * len(self.members)

    @staticmethod
    def number(kind: int, outcome: int) -> int:
        return kind * len(LastOutcome) + outcome

    def add(self, task: int, pool: int) -> None:
        self.pool_of[task] = pool
        self.members[pool].add(task)

    def discard(self, task: int) -> None:
        pool = self.pool_of[task]
        if pool >= 0:
            self.members[pool].remove(task)
            self.pool_of[task] = -1

    def take(self, pool: int, rng: random.Random) -> int:
        members = self.members[pool]
        task: int = members.pop(int(rng.random() * len(members)))
        self.pool_of[task] = -1
        return task

    def record(self, pool: int, trained: bool, failed: bool) -> None:
        self.groups[pool] = self.groups[pool] * MEMORY + 1
        self.trained[pool] = self.trained[pool] * MEMORY + trained
        self.failed[pool] = self.failed[pool] * MEMORY + failed

    def sizes(self) -> np.ndarray:
        return _by_kind([len(members) for members in self.members])

    def trainable_shares(self) -> np.ndarray:
        """Estimates the chance that a pool's next group trains. It is hopeful where nothing is known."""
        return self._shares(self.trained, prior=1.0)

    def failing_shares(self) -> np.ndarray:
        return self._shares(self.failed, prior=0.0)

    def _shares(self, counts: list[float], prior: float) -> np.ndarray:
        groups = _by_kind(self.groups)
        hits = _by_kind(counts)
        share_of_kind = (hits.sum(1, keepdims=True) + prior) / (groups.sum(1, keepdims=True) + 1.25)
        return (hits + PRIOR_GROUPS * share_of_kind) / (groups + PRIOR_GROUPS)


def new_tasks_first(sizes: np.ndarray, worth: np.ndarray) -> np.ndarray:
    """While a kind has new tasks, a task that was tried is worth only what it promises beyond them.

    Drawing it again for less would narrow what the policy sees, and save no rollouts.
    """
    worth_of_new = np.where(sizes[:, [LastOutcome.NEW]], worth[:, [LastOutcome.NEW]], 0.0)
    is_repeat = [outcome in (LastOutcome.TRAINED, LastOutcome.RESTED) for outcome in LastOutcome]
    return np.maximum(worth - worth_of_new * is_repeat, 0.0)


def draw_weights(sizes: np.ndarray, worth: np.ndarray, explore: float, exponent: float) -> np.ndarray:
    """Weighs pools by their worth, with an even share for every kind so that none starves.

    The square root of a pool's size keeps a handful of good tasks from being drawn every step.
    """
    breadth = np.sqrt(sizes)
    by_worth = breadth * worth**exponent
    even = breadth / np.maximum(breadth.sum(1, keepdims=True), 1e-12)
    return (1 - explore) * by_worth / by_worth.sum() + explore * even / even.sum()


def _by_kind(by_pool: list[float]) -> np.ndarray:
    return np.reshape(by_pool, (-1, len(LastOutcome)))
