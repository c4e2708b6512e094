"""Shadow evaluation: verl's validation, with each rollout's verdict kept."""

import math
from collections.abc import Callable

import transfer_queue as tq
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from ...run.metrics import outcome_metrics, prefixed
from ...verifiers import Verdict
from ..verl_internals import Metrics, VerlStages
from .queue import POLL_S, Tags, poll, read_rollouts


class _NothingScorable(Exception):
    pass


class ShadowBuffer(ReplayBuffer):
    """Serves validation, through the job's own buffer if one is given."""

    def __init__(self, own: ReplayBuffer | None = None) -> None:
        super().__init__("sync", {}, None, "drop", {}, poll_interval=4 * POLL_S)
        self._sample = own.sample if own else super().sample
        self.outcomes: list[tuple[str, Verdict]] = []
        self._check_alive: Callable[[], None] = lambda: None
        self._patience_s = math.inf

    def watch(self, check_alive: Callable[[], None], patience_s: float) -> None:
        self._check_alive, self._patience_s = check_alive, patience_s

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[KVBatchMeta, Metrics]:
        poll(partition_id, _unfinished, self._check_alive, self._patience_s)
        batch, metrics = self._sample(global_steps=global_steps, partition_id=partition_id, batch_size=batch_size)
        rollouts = [rollout for group in read_rollouts(batch.keys, partition_id).values() for rollout in group]
        if rollouts:
            kinds = tq.kv_batch_get([each.keys[-1] for each in rollouts], partition_id, ["uid", "data_source"])
            names = list(kinds["data_source"]) if "data_source" in kinds else ["default"] * len(rollouts)
            self.outcomes += [(str(kind), each.verdict) for kind, each in zip(names, rollouts, strict=True)]
        if unscorable := [key for each in rollouts if each.verdict.reward is None for key in each.keys]:
            tq.kv_clear(unscorable, partition_id)
        if len(unscorable) == len(batch):
            raise _NothingScorable
        return batch.select_keys([key for key in batch.keys if key not in set(unscorable)]), metrics


def _unfinished(tags: Tags) -> int:
    return sum(tag.get("status") in ("pending", "running") for tag in tags.values())


def evaluate(trainer: VerlStages, success: float) -> Metrics:
    buffer: ShadowBuffer = trainer.shadow_buffer
    buffer.outcomes, training_buffer = [], trainer.replay_buffer
    if trainer.get_reward_handles() is not None:  # a colocated reward model has not scored when the buffer is read
        trainer.replay_buffer = buffer
    trainer.on_validate_begin()
    try:
        metrics = trainer.validate()
    except _NothingScorable:
        metrics = {}
    trainer.on_validate_end()
    trainer.replay_buffer = training_buffer
    unscorable = sum(verdict.reward is None for _, verdict in buffer.outcomes)
    return metrics | prefixed("ballast/shadow", outcome_metrics(buffer.outcomes, success) | {"unscorable": unscorable})
