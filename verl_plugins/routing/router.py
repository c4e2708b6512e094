"""Draws the tasks most likely to give signal, and files each one away by its group's route."""

import random
from collections import defaultdict, deque

import numpy as np

from verl_plugins.routing.catalog import Catalog, Draw, Task
from verl_plugins.routing.group import Group, Route, reaches
from verl_plugins.routing.pools import LastOutcome, Pools, draw_weights, new_tasks_first
from verl_plugins.routing.selection import Selection
from verl_plugins.routing.states import Status, TaskStates
from verl_plugins.routing.table import KindHistory, RoutingTable
from verl_plugins.settings import RouterSettings

TASKS_PER_KIND_PROBE = 2
REVIEW_SHARE_OF_A_PROBE = 0.5
_WAITING = {"replay": Status.REPLAY, "resting": Status.RESTING, "quarantine": Status.NO_PATH, "dropped": Status.DROPPED}


class Router:
    """Decides on every group, and is the default `TaskSampler`.

    Every task is in exactly one place: a pool, the calendar, the reviews, out for rollouts, or waiting for a tool.
    """

    def __init__(
        self, catalog: Catalog, settings: RouterSettings, success: float, seed: int, selection: Selection
    ) -> None:
        self.catalog = catalog
        self.settings = settings
        self.success = success
        self.rng = random.Random(seed)
        self.step = 0
        self.kinds = [KindHistory() for _ in catalog.kinds]
        self.kind_probes: dict[int, tuple[int, int]] = {}  # a quarantined kind's due step and interval
        self.tasks = TaskStates(len(catalog))
        self.pools = Pools(len(catalog), len(catalog.kinds))
        self.calendar: defaultdict[int, list[int]] = defaultdict(list)  # waiting tasks, by their due step
        self.reviews: deque[int] = deque()  # mastered and no-path tasks that are due, oldest first
        self.review_credit = 0.0
        self._table = RoutingTable(settings, success)
        self._selection = selection
        self._probing = False
        for task, kind in enumerate(catalog.kind_of):
            if task in catalog.missing_tools:
                self.tasks.set_status(task, Status.MISSING_TOOL)
            else:
                self.pools.add(task, Pools.number(kind, LastOutcome.NEW))

    def begin_step(self, step: int, probe: bool = False) -> None:
        """Wakes the tasks that are due. A probe wakes every waiting task, and allows more reviews."""
        self.step = step
        self._probing = probe
        self.review_credit = min(self.review_credit, 1 - 1e-9)  # only a fraction carries over, for small batches
        due_steps = [due for due in self.calendar if probe or due <= step]
        for due in sorted(due_steps):
            for task in sorted(self.calendar.pop(due)):
                if self.tasks.due[task] == due:
                    self.wake(task)
        if probe:
            self.kind_probes = {kind: (step, interval) for kind, (_, interval) in self.kind_probes.items()}

    def draw(self, tasks: Catalog, count: int) -> list[Draw]:
        """Draws up to `count` tasks. Each stays out until its group is observed."""
        draws = self._draw_kind_probes(count)
        draws += self._draw_reviews(count, room=count - len(draws))
        draws += self._draw_from_pools(count - len(draws))
        return draws

    def observe(self, task: Task, group: Group) -> None:
        """Sets the group's decision, which is its route and the rollouts that train, and files its task away."""
        position = group.draw.task
        kind = self.catalog.kind_of[position]
        avoidable = not self._would_draw(position)
        history = self.tasks.history(position)
        routed = self._table.route(group, history, self.kinds[kind], self.step, task.stages, bool(task.missing_tools))
        weights = self._selection.weights(task, group, routed.route == "train", self.rng)
        group.decision = routed._replace(weights=weights, avoidable=avoidable)
        if task.missing_tools:
            return
        self.tasks.set_history(position, history)
        if routed.route != "dropped":
            self._learn_from(task, group)
        self._file(position, routed.route)

    def trainable_share(self) -> float:
        """Estimates the share of its next draws whose groups will train."""
        sizes = self._open_sizes()
        if not sizes.any():
            return 1.0
        return float((self._draw_weights(sizes) * self.pools.trainable_shares()).sum())

    def at_its_stage(self, draw: Draw) -> Draw:
        """Cuts a draw short at its kind's current stage, if its task is being trained in stages."""
        stages = self.catalog.stages[draw.task]
        if draw.stage is not None or not stages or not self.settings.stages:
            return draw
        kind = self.kinds[self.catalog.kind_of[draw.task]]
        is_new = self.tasks.last_outcome[draw.task] == LastOutcome.NEW and not draw.review
        if self.tasks.staged[draw.task] or (is_new and kind.staging):
            return draw._replace(stage=min(kind.stage, stages - 1))
        return draw

    def withdraw(self, task: int) -> None:
        """Takes a task out of wherever it waits, because something else has drawn it."""
        self.pools.discard(task)
        due = self.tasks.due[task]
        if due:
            self.calendar[due].remove(task)
            self.tasks.due[task] = 0
        elif self.tasks.status[task] != Status.MAIN and task in self.reviews:
            self.reviews.remove(task)

    def wake(self, task: int) -> None:
        self.tasks.due[task] = 0
        status = self.tasks.status[task]
        if status in (Status.REPLAY, Status.NO_PATH):
            self.reviews.append(task)
        elif status == Status.RESTING:
            self.admit(task, LastOutcome.RESTED)
        else:
            self.admit(task, self.tasks.last_outcome[task])

    def admit(self, task: int, last_outcome: int) -> None:
        """Puts a task into its pool."""
        self.tasks.set_status(task, Status.MAIN)
        self.tasks.last_outcome[task] = last_outcome
        self.pools.add(task, Pools.number(self.catalog.kind_of[task], last_outcome))

    def metrics(self) -> dict[str, float]:
        metrics = {f"tasks/{status.name.lower()}": float(self.tasks.counts[status]) for status in Status}
        for name, kind in zip(self.catalog.kinds, self.kinds, strict=True):
            if kind.staging or kind.stage:
                metrics[f"stage/{name}"] = kind.stage
        return metrics

    def _would_draw(self, task: int) -> bool:
        if self.tasks.status[task] == Status.MISSING_TOOL or self.tasks.due[task] > self.step:
            return False
        return self.catalog.kind_of[task] not in self.kind_probes

    def _learn_from(self, task: Task, group: Group) -> None:
        """Updates the pool's history, the kind's quarantine, and whether the task is trained in stages."""
        draw = group.draw
        if draw.pool >= 0:
            trained = bool(group.decision.weights)
            failed = not trained and not reaches(group.mean, self.success)
            self.pools.record(draw.pool, trained, failed)

        kind = self.catalog.kind_of[draw.task]
        if not self._table.kind_has_no_path(self.kinds[kind]):
            self.kind_probes.pop(kind, None)
        elif kind not in self.kind_probes:
            self._schedule_probe(kind, last_interval=0)

        solved = group.is_whole(task.stages) and reaches(max(group.scored), self.success)
        stays_staged = group.stage is not None and not solved
        self.tasks.staged[draw.task] = group.decision.route == "staged" or stays_staged

    def _file(self, task: int, route: Route) -> None:
        self.pools.discard(task)  # an observing router is shown tasks that it never drew
        self.tasks.due[task] = 0
        if route == "train":
            self.tasks.interval[task] = 0
            self.admit(task, LastOutcome.TRAINED)
            return
        if route == "staged":
            self.admit(task, LastOutcome.STAGED)
            return
        wait = 1  # an outage is no fault of the task's
        if route != "dropped":
            wait = self._longer(self.tasks.interval[task])
            self.tasks.interval[task] = wait
        self.tasks.set_status(task, _WAITING[route])
        self.tasks.due[task] = self.step + wait
        self.calendar[self.step + wait].append(task)

    def _longer(self, interval: int) -> int:
        return min(max(2 * interval, self.settings.first_interval), self.settings.max_interval)

    def _schedule_probe(self, kind: int, last_interval: int) -> None:
        interval = self._longer(last_interval)
        self.kind_probes[kind] = (self.step + interval, interval)

    def _draw_kind_probes(self, room: int) -> list[Draw]:
        draws: list[Draw] = []
        for kind, (due, interval) in self.kind_probes.items():
            if due > self.step or len(draws) >= room:
                continue
            self._schedule_probe(kind, interval)
            limit = min(room, len(draws) + TASKS_PER_KIND_PROBE)
            for outcome in LastOutcome:
                pool = Pools.number(kind, outcome)
                while self.pools.members[pool] and len(draws) < limit:
                    draws.append(self._take(pool, chance=0.0))
        return draws

    def _draw_reviews(self, count: int, room: int) -> list[Draw]:
        share = REVIEW_SHARE_OF_A_PROBE if self._probing else self.settings.review_share
        self.review_credit += count * share
        draws: list[Draw] = []
        while self.reviews and self.review_credit >= 1 and len(draws) < room:
            self.review_credit -= 1
            draws.append(self.at_its_stage(Draw(self.reviews.popleft(), chance=0.0, review=True)))
        return draws

    def _draw_from_pools(self, count: int) -> list[Draw]:
        draws: list[Draw] = []
        chances = self.pools.trainable_shares().ravel().tolist()
        while len(draws) < count:
            sizes = self._open_sizes()
            if not sizes.any():
                break
            weights = self._draw_weights(sizes).ravel().tolist()
            for pool in self.rng.choices(range(len(weights)), weights, k=count - len(draws)):
                if self.pools.members[pool]:
                    draws.append(self._take(pool, chances[pool]))
        return draws

    def _take(self, pool: int, chance: float) -> Draw:
        return self.at_its_stage(Draw(self.pools.take(pool, self.rng), chance=chance, pool=pool))

    def _draw_weights(self, sizes: np.ndarray) -> np.ndarray:
        worth = self.pools.trainable_shares() + self.settings.failure_weight * self.pools.failing_shares()
        worth = new_tasks_first(sizes, worth)
        return draw_weights(sizes, worth, self.settings.explore, self.settings.priority_exponent)

    def _open_sizes(self) -> np.ndarray:
        """Returns the pools' sizes, with 0 for those of quarantined kinds."""
        sizes = self.pools.sizes()
        sizes[list(self.kind_probes)] = 0
        return sizes
