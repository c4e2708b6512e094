"""The first release's difficulty pools: verl's own trainer, drawing easy and hard tasks less often."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from uuid import uuid4

import numpy as np
import transfer_queue as tq
from omegaconf import DictConfig
from verl.trainer.ppo.v1.trainer_base import register_trainer
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils import tensordict_utils as tu
from verl.utils.dataset.rl_dataset import collate_fn

from ..adapter.verl_internals import Metrics, StockStages
from ..routing.samplers import weight_of
from .pools import WEIGHTS


@register_trainer("ballast_difficulty_pools")
class DifficultyPoolsTrainer(StockStages, PPOTrainerSync):
    def __init__(self, config: DictConfig) -> None:
        config.trainer.v1.trainer_mode = "sync"  # verl takes every other name for asynchronous
        super().__init__(config)

    def on_train_begin(self) -> None:
        saved = self._checkpoint(self.global_steps - 1) / WEIGHTS
        resumed = self.global_steps > 1 and saved.exists()
        self._weights = np.load(saved) if resumed else np.ones(len(self.train_dataset))  # an unseen task is normal

    def prepare_step(self) -> Metrics:
        rng, weights = np.random.default_rng([self.config.data.seed or 0, self.global_steps]), self._weights
        tasks = rng.choice(len(weights), self.config.data.train_batch_size, replace=False, p=weights / weights.sum())
        self._drawn = {uuid4().hex: int(task) for task in tasks}
        batch = tu.get_tensordict(
            collate_fn([self.train_dataset[task] | {"uid": uid} for uid, task in self._drawn.items()])
        )
        tu.assign_non_tensor_data(batch, "global_steps", self.global_steps)
        self.start_rollouts(batch)
        return {}

    def step(self, metrics: Metrics, timing_raw: Metrics) -> tq.KVBatchMeta:
        batch = super().step(metrics, timing_raw)
        rewards = defaultdict(list)
        scores = tq.kv_batch_get(batch.keys, batch.partition_id, ["rm_scores"])["rm_scores"]
        for key, score in zip(batch.keys, scores.unbind(), strict=True):
            rewards[key.split("_")[0]].append(float(score.sum()))
        for uid in self._drawn.keys() & rewards.keys():
            self._weights[self._drawn[uid]] = weight_of(fmean(rewards[uid]))
        return batch

    def on_step_end(self) -> None:
        if (checkpoint := self._checkpoint(self.global_steps)).exists():
            np.save(checkpoint / WEIGHTS, self._weights)
        super().on_step_end()

    def _checkpoint(self, step: int) -> Path:
        return Path(self.config.trainer.default_local_dir, f"global_step_{step}")
