"""Tasks that can be drawn now, pooled by kind and by what their last group showed."""

import random
from array import array
from enum import IntEnum

import numpy as np
from sortedcontainers import SortedList

YIELD_MEMORY = 0.96  # per group: the policy moves, so old outcomes fade
PRIOR_GROUPS = 2.0


class Standing(IntEnum):
    NEW = 0
    TAUGHT = 1  # its last group trained
    STAGED = 2
    RESTED = 3  # back from a rest


class Pools:
    """Members are kept sorted, so that a resumed run draws the same tasks as an unbroken one."""

    def __init__(self, tasks: int, kinds: int) -> None:
        self.members = [SortedList() for _ in range(kinds * len(Standing))]
        self.pool_of = array("i", [-1]) * tasks
        self.groups = [0.0] * len(self.members)  # fading counts of groups seen, and of those that trained
        self.taught = [0.0] * len(self.members)
        self.failed = [0.0] * len(self.members)  # and of those that neither trained nor succeeded

    @staticmethod
    def number(kind: int, standing: int) -> int:
        return kind * len(Standing) + standing

    def add(self, task: int, pool: int) -> None:
        self.pool_of[task] = pool
        self.members[pool].add(task)

    def discard(self, task: int) -> None:
        if (pool := self.pool_of[task]) >= 0:
            self.members[pool].remove(task)
            self.pool_of[task] = -1

    def take(self, pool: int, rng: random.Random) -> int:
        members = self.members[pool]
        task: int = members.pop(int(rng.random() * len(members)))
        self.pool_of[task] = -1
        return task

    def record(self, pool: int, taught: bool, failed: bool = False) -> None:
        self.groups[pool] = self.groups[pool] * YIELD_MEMORY + 1
        self.taught[pool] = self.taught[pool] * YIELD_MEMORY + taught
        self.failed[pool] = self.failed[pool] * YIELD_MEMORY + failed

    def sizes(self) -> np.ndarray:
        """[kinds, standings]"""
        return np.array([len(members) for members in self.members]).reshape(-1, len(Standing))

    def yields(self) -> np.ndarray:
        """[kinds, standings]: the chance of a trainable group. A pool with little history leans on its kind's."""
        return self._shares(self.taught, prior=1.0)  # hopeful when unknown

    def failures(self) -> np.ndarray:
        return self._shares(self.failed, prior=0.0)

    def _shares(self, counts: list[float], prior: float) -> np.ndarray:
        groups, some = (np.reshape(each, (-1, len(Standing))) for each in (self.groups, counts))
        of_kind = (some.sum(1, keepdims=True) + prior) / (groups.sum(1, keepdims=True) + 1.25)
        return (some + PRIOR_GROUPS * of_kind) / (groups + PRIOR_GROUPS)


def draw_weights(sizes: np.ndarray, yields: np.ndarray, explore: float, focus: float = 1.0) -> np.ndarray:
    """In proportion to yield, to the power `focus`, with an even share for every kind so that none starves.

    The square root of a pool's size keeps a handful of good tasks from being drawn every step.
    """
    breadth = np.sqrt(sizes)
    by_yield = breadth * yields**focus
    even = breadth / np.maximum(breadth.sum(1, keepdims=True), 1e-12)
    return (1 - explore) * by_yield / by_yield.sum() + explore * even / even.sum()
