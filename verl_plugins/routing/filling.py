"""Fills each step's batch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..errors import BadInput
from .catalog import Task
from .filters import BestAndWorst, GroupFilter, KeepAll
from .group import Decision, Group, reaches
from .rollouts import FinishedGroup, Rollout, RolloutSource
from .router import Draw, Router
from .samplers import InOrder, TaskSampler
from .successes import RareSuccesses

MIN_YIELD = 0.05


@dataclass(frozen=True)
class Routed:
    rolled_out: FinishedGroup
    group: Group
    decision: Decision
    avoidable: bool = False  # the router, had it been drawing, would not have paid for it


@dataclass
class Filled:
    train: list[FinishedGroup] = field(default_factory=list)
    routed: list[Routed] = field(default_factory=list)  # every group that finished during the step
    too_stale: int = 0


@dataclass(frozen=True)
class Pipeline:
    """An asynchronous trainer keeps `batches_ahead` running while it updates."""

    batches_ahead: float
    max_staleness: int | None = None  # weight versions that a group may span
    wait_for_stale: bool = False


class BatchFiller:
    """The router draws the tasks unless a `sampler` does, and its table says which groups train unless a filter does.

    `in_order` stands for a sampler that follows it, with a filter that keeps all.
    """

    def __init__(
        self,
        router: Router,
        source: RolloutSource,
        batch_size: int,
        pipeline: Pipeline | None = None,
        in_order: Iterator[int] | None = None,
        sampler: TaskSampler | None = None,
        group_filter: GroupFilter | None = None,
        successes: RareSuccesses | None = None,
    ) -> None:
        self._router, self._source, self._batch_size = router, source, batch_size
        self._pipeline = pipeline
        self._sampler = sampler or (InOrder(in_order) if in_order else None)
        self._filter = group_filter or (KeepAll() if in_order else None)
        self._budget = 1 if in_order and not group_filter else router.settings.budget
        self._ready: list[FinishedGroup] = []
        self._successes = None if self._sampler or self._filter else successes

    def fill(self, step: int, probe: bool = False) -> Filled:
        """Ends because each pass either spends budget or collects a running group."""
        self._router.begin_step(step, probe)
        filled = Filled()
        wanted = self._batch_size * (1 + (self._pipeline.batches_ahead if self._pipeline else 0))
        budget = math.ceil(wanted * self._budget)
        replays = self._replays()
        while True:
            self._drop_stale(step, filled)
            draws = self._refill(wanted - sum(each.chance for each in replays), budget)
            if replays or draws:
                # Together: with two submissions, timing would decide what the engine batches, and so its rounding.
                self._source.submit(replays + draws, step)
                replays, budget = [], budget - len(draws)
            if not self._source.running() or self._can_leave_running(step):
                break
            unwanted: list[Rollout] = []
            filled.routed += [self._route(rolled_out, unwanted) for rolled_out in self._source.collect()]
            self._source.discard(unwanted)  # together, because each call is a trip to the queue
        # Synchronous surplus is on-policy now and stale later, so all of it trains. Asynchronous surplus waits.
        self._ready.sort(key=lambda rolled_out: rolled_out.drawn_at)
        taken = self._batch_size if self._pipeline else len(self._ready)
        filled.train, self._ready = self._ready[:taken], self._ready[taken:]
        return filled

    def watch(self, step: int, groups: list[FinishedGroup]) -> Filled:
        """Routes groups that verl has drawn and trained on, to show what the router would have done."""
        self._router.begin_step(step)
        return Filled(groups, [self._observe(each, drew=False) for each in groups])

    def _replays(self) -> list[Draw]:
        if not self._successes:
            return []
        count = math.ceil(self._router.settings.replay_share * self._batch_size)
        running = {draw.task for draw, _ in self._source.running()}
        draws = [each for each in self._successes.draw(self._router.catalog, count) if each.task not in running]
        for draw in draws:
            self._router.withdraw(draw.task)
        return draws

    def _refill(self, wanted: float, budget: int) -> list[Draw]:
        shortfall = wanted - len(self._ready) - sum(draw.chance for draw, _ in self._source.running())
        if shortfall < max(0.5, (1 - self._router.settings.min_fill) * self._batch_size) or budget <= 0:
            return []
        if self._sampler:
            count, tasks = min(budget, math.ceil(shortfall)), self._router.catalog
            draws = list(self._sampler.draw(tasks, count))[:count]
            if wrong := [each for each in draws if not (isinstance(each, Draw) and 0 <= each.task < len(tasks))]:
                raise BadInput(f"ballast.router.sampler gave {wrong[0]!r}, not the Draw of one of {len(tasks)} tasks")
            return draws
        return self._router.draw(min(budget, math.ceil(shortfall / max(self._router.expected_yield(), MIN_YIELD))))

    def _observe(self, rolled_out: FinishedGroup, drew: bool) -> Routed:
        group = rolled_out.group()
        avoidable = not drew and not self._router.would_draw(rolled_out.draw.task)
        return Routed(rolled_out, group, self._router.observe(rolled_out.draw, group), avoidable)

    def _route(self, rolled_out: FinishedGroup, unwanted: list[Rollout]) -> Routed:
        routed = self._observe(rolled_out, drew=not self._sampler)
        task, group = self._router.catalog[rolled_out.draw.task], routed.group
        if self._sampler:
            self._sampler.observe(task, group)
        chosen = self._choose(routed, task)
        unwanted += [each for each in (*rolled_out.rollouts, rolled_out.replayed) if each and not _among(each, chosen)]
        if chosen:
            self._ready.append(FinishedGroup(rolled_out.draw, chosen, rolled_out.drawn_at))
        return routed

    def _choose(self, routed: Routed, task: Task) -> list[Rollout]:
        """The rollouts that train."""
        finished, settings = routed.rolled_out, self._router.settings
        if self._filter:
            return _filtered(self._filter, task, finished)
        if replayed := self._follow_successes(routed, task):
            finished = FinishedGroup(finished.draw, [*finished.rollouts, replayed], finished.drawn_at)
        elif routed.decision.route != "train":
            return []
        if (count := settings.trained_rollouts) == 1:
            return self._best(finished, task)
        return _filtered(BestAndWorst(count), task, finished) if count else finished.scorable()

    def _best(self, finished: FinishedGroup, task: Task) -> list[Rollout]:
        """Stages are a task's partial credit. Past them, the best failure teaches the safest way to fail."""
        group, router = finished.group(), self._router
        best = max(group.scored)
        if task.stages and router.settings.stages and group.is_whole(task.stages) and not reaches(best, router.success):
            return []
        # The first of equals: to take the shortest would be a length penalty that nobody asked for.
        return [finished.rollouts[group.rewards.index(best)]]

    def _follow_successes(self, routed: Routed, task: Task) -> Rollout | None:
        """Returns the group's replayed success, if no fresh rollout has succeeded."""
        group, replayed, success = routed.group, routed.rolled_out.replayed, self._router.success
        if not self._successes or not group.scored or not group.is_whole(task.stages):
            return None
        self._successes.observe(task, group)
        if replayed and not reaches(replayed.verdict.reward or 0.0, success):  # the task, or its customer, has changed
            self._successes.forget(task)
            replayed = None
        self._successes.keep(task, routed.rolled_out)
        return None if reaches(max(group.scored), success) else replayed

    def _can_leave_running(self, step: int) -> bool:
        pipeline = self._pipeline
        if not pipeline or len(self._ready) < self._batch_size:
            return False
        if pipeline.wait_for_stale and pipeline.max_staleness:
            return all(step - drawn_at + 1 < pipeline.max_staleness for _, drawn_at in self._source.running())
        return True

    def _drop_stale(self, step: int, filled: Filled) -> None:
        pipeline = self._pipeline
        if not pipeline or not pipeline.max_staleness or pipeline.wait_for_stale:
            return
        oldest = step + 1 - pipeline.max_staleness
        stale = [rolled_out for rolled_out in self._ready if rolled_out.drawn_at < oldest]
        self._ready = [rolled_out for rolled_out in self._ready if rolled_out.drawn_at >= oldest]
        self._source.discard([each for group in stale for each in group.rollouts if each.verdict.reward is not None])
        filled.too_stale += len(stale)


def _filtered(group_filter: GroupFilter, task: Task, finished: FinishedGroup) -> list[Rollout]:
    scorable = finished.scorable()
    answer = len(scorable) >= 2 and group_filter.trains(task, finished.group())
    if isinstance(answer, Sequence):
        return [scorable[place] for place in sorted(set(answer))] if len(set(answer)) >= 2 else []
    return scorable if answer else []


def _among(rollout: Rollout, others: list[Rollout]) -> bool:
    return any(rollout is each for each in others)
