"""A step whose tasks and groups the router chooses."""

import time

from transfer_queue import KVBatchMeta
from verl.utils.debug import marked_timer

from ...routing.filling import Filled
from ...run.supervisor import Supervisor
from ..verl_internals import Metrics, VerlStages
from .queue import GroupQueue, read_text, read_trained
from .update import update


class RoutedStep:
    """Fills a batch from the queue, and updates the policy on it."""

    def __init__(self, trainer: VerlStages, supervisor: Supervisor, queue: GroupQueue) -> None:
        self._trainer, self._supervisor, self._queue = trainer, supervisor, queue
        self._scores: list[float] = []

    def run(self, metrics: Metrics) -> KVBatchMeta | None:
        trainer, supervisor, step = self._trainer, self._supervisor, self._trainer.global_steps
        filled = self._fill(metrics)
        if not filled.train:
            return None
        sample = filled.train[step % len(filled.train)]
        keys = [each.keys[-1] for each in sample.scorable()]
        with supervisor.timed():
            texts = read_text(keys, trainer.tokenizer)  # before the update rewrites the mask that tells who spoke
        rollouts = [each for group in filled.train for each in group.scorable()]
        batch = self._queue.take(rollouts)
        batch = update(trainer, batch, rollouts, supervisor.settings, supervisor.beta.beta, metrics)
        with supervisor.timed():
            supervisor.journal.write_sample(step, sample, lambda _: texts, read_trained(keys))
        return batch

    def finish(self, batch: KVBatchMeta | None, metrics: Metrics) -> None:
        """verl has measured the trained batch, but people read its scores as those of the whole step."""
        if scores := self._scores:
            figures = {"mean": sum(scores) / len(scores), "max": max(scores), "min": min(scores)}
            penalised = self._trainer.config.algorithm.use_kl_in_reward  # only a trained rollout has its penalty
            for name in ("score",) if penalised else ("score", "rewards"):
                metrics.update({f"critic/{name}/{figure}": value for figure, value in figures.items()})

    def _fill(self, metrics: Metrics) -> Filled:
        trainer, timing = self._trainer, self._trainer.timing_raw
        with marked_timer("gen", timing):
            trainer.on_sample_begin()
            before = self._routing_clock()
            filled, found = self._supervisor.fill(trainer.global_steps)
            timing["routing"] = self._routing_clock() - before
            trainer.on_sample_end()
        metrics.update(found, **{"ballast/queued_rows": self._queue.rows})
        rollouts = [each for routed in filled.routed for each in routed.rolled_out.scorable()]
        self._scores = [each.verdict.reward or 0.0 for each in rollouts]
        if rollouts:
            trainer.dump_rollouts(self._queue.peek(rollouts))
        with self._supervisor.timed():
            groups, journal = [routed.rolled_out for routed in filled.routed], self._supervisor.journal
            journal.write_failures(trainer.global_steps, groups, lambda keys: read_text(keys, trainer.tokenizer))
        self._queue.clear_discarded()
        return filled

    def _routing_clock(self) -> float:
        """Stands still for rollouts and monitors."""
        return time.perf_counter() - self._queue.rollout_seconds - self._supervisor.seconds
