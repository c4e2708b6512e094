"""Every private name of verl's trainer and agent worker that Ballast uses. A test fails if verl changes one."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

from hydra.utils import get_class
from omegaconf import OmegaConf
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, _agent_loop_registry
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.trainer.ppo.v1.trainer_base import PPOTrainer

from ..config import sequence_parallel_size
from ..episodes.splitting import TurnSplitter
from ..prefixes.placing import order_by_rank
from ..tickets.sources import reading_once

Metrics = dict[str, Any]


class StockStages(PPOTrainer):
    """Changes nothing in verl's trainer."""

    def start_rollouts(self, prompts: TensorDict) -> None:
        self._submit_batch_to_rollout(prompts)


class StepHooks(Protocol):
    """What is called between the stages of verl's own step."""

    def after_sampling(self, batch: KVBatchMeta) -> KVBatchMeta: ...

    def before_advantages(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta: ...

    def before_update(self, batch: KVBatchMeta) -> None: ...


class VerlStages(StockStages):
    """verl's stages under public names, and hooks where Ballast adds to them."""

    mini_batches = 1  # how many the next batch will be cut into
    hooks: StepHooks | None = None
    splitter: TurnSplitter | None = None  # finds the calls in the rollouts of an agent loop that records none

    keeps_groups_together = False

    @property
    def pads_in_full(self) -> bool:
        """A critic, Ulysses and a virtual pipeline each count on mini-batches of the configured size."""
        stages = OmegaConf.select(self.config, "actor_rollout_ref.actor.megatron.virtual_pipeline_model_parallel_size")
        return bool(self.use_critic or sequence_parallel_size(self.config) > 1 or (stages or 1) > 1)

    def stock_step(self, metrics: Metrics, hooks: StepHooks) -> KVBatchMeta:
        self.hooks = hooks
        return self.step(metrics, self.timing_raw)

    def restart_saved_rollouts(self) -> None:
        self._reissue_inflight_prompts()

    def weight_sync_metrics(self) -> Metrics:
        return self._consume_sync_metrics()

    def pad_and_balance(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        return self._balance_batch(batch, metrics=metrics)

    def add_old_log_probs(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        return self._compute_old_log_prob(batch, metrics=metrics)

    def add_reference_log_probs(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        return self._compute_ref_log_prob(batch, metrics=metrics)

    def add_values(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        return self._compute_values(batch, metrics=metrics)

    def update_critic(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        return self._update_critic(batch, metrics=metrics)

    def add_verl_metrics(self, batch: KVBatchMeta, metrics: Metrics, epoch: int) -> None:
        self._compute_metrics(batch, metrics, self.timing_raw, global_steps=self.global_steps, epoch=epoch)

    def dump_rollouts(self, batch: KVBatchMeta) -> None:
        if self.config.trainer.rollout_data_dir:
            self._log_rollout_data(batch, self.timing_raw, self.config.trainer.rollout_data_dir)

    def validate(self) -> Metrics:
        return self._validate()

    def save_weights(self) -> None:
        self._save_checkpoint()

    def start_profiling(self) -> None:
        self._start_profiling()

    def stop_profiling(self) -> None:
        self._stop_profiling()

    def finish_dumps(self) -> None:
        self._shutdown_dump_executor()

    def on_data_ready(self) -> None:
        """The data sets exist, and no worker has started."""

    def _init_dataloader(self) -> None:
        with reading_once():
            super()._init_dataloader()
        self.on_data_ready()

    def _balance_batch(self, batch: KVBatchMeta, metrics: Metrics, **options: object) -> KVBatchMeta:
        batch = super()._balance_batch(self.hooks.after_sampling(batch) if self.hooks else batch, metrics, **options)
        if self.keeps_groups_together and self.ranks > 1:
            groups, lengths = [key.split("_")[0] for key in batch.keys], [tag["seq_len"] for tag in batch.tags]
            batch.reorder(order_by_rank(groups, lengths, self.ranks))
        return batch

    def _compute_advantage(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        batch = self.hooks.before_advantages(batch, metrics) if self.hooks else batch
        return super()._compute_advantage(batch, metrics)

    def _update_actor(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        if self.hooks:
            self.hooks.before_update(batch)
        return super()._update_actor(batch, metrics)

    def _get_required_batch_multiple(self, dp_size: int) -> int:
        """A routed batch has any size. Pad it only as far as its mini-batches need, not to their configured size."""
        self.ranks = dp_size
        if self.pads_in_full or self.hooks:
            return int(super()._get_required_batch_multiple(dp_size))
        section = self.config.actor_rollout_ref
        if section.actor.use_dynamic_bsz:
            return dp_size * self.mini_batches
        update = (section.actor.ppo_micro_batch_size_per_gpu or 1) * self.mini_batches
        scoring = (each.log_prob_micro_batch_size_per_gpu or 1 for each in (section.rollout, section.ref))
        return dp_size * math.lcm(update, *scoring)


def registered_loop(name: str) -> Mapping[str, object]:
    """An agent loop's `_target_` and its arguments."""
    if name not in _agent_loop_registry:
        raise ValueError(f"no agent loop is named {name!r}: list yours in agent.agent_loop_config_path")
    return _agent_loop_registry[name]


_AgentWorker: Any = AgentLoopWorkerTQ.__ray_actor_class__  # Ray does not let an actor class be subclassed


class WorkerStages(_AgentWorker):
    """The stages of verl's agent worker under public names."""

    def on_group_start(self, size: int) -> None:
        """Comes for every group of a batch before any of their episodes starts."""

    async def play(
        self, params: dict[str, object], trajectory: dict[str, object], agent_name: str, **row: object
    ) -> None:
        """Runs, scores and stores one episode."""
        await super()._run_agent_loop(params, trajectory, agent_name=agent_name, trace=False, **row)

    def loop_class(self, agent_name: str) -> type[AgentLoopBase]:
        return get_class(str(registered_loop(agent_name)["_target_"]))

    async def score(self, outputs: list[AgentLoopOutput], row: Mapping[str, object]) -> None:
        await self._compute_score(outputs if isinstance(outputs, list) else [outputs], kwargs=row)

    async def _run_prompt(
        self, prompt: dict[str, Any], params: dict[str, object], trajectory: dict[str, object], trace: bool
    ) -> None:
        rollout = self.config.actor_rollout_ref.rollout
        self.on_group_start(
            int(prompt.get("__rollout_n__", (rollout.val_kwargs if trajectory["validate"] else rollout).n))
        )
        await super()._run_prompt(prompt, params, trajectory, trace)

    async def _run_agent_loop(
        self, params: dict[str, object], trajectory: dict[str, object], *, agent_name: str, trace: bool, **row: object
    ) -> None:
        await self.play(params, trajectory, agent_name, **row)
