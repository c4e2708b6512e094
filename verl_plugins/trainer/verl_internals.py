"""Every private name of verl's trainer and agent worker that Ballast uses. A test fails if verl changes one."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from hydra.utils import get_class
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, _agent_loop_registry
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.trainer.ppo.v1.trainer_base import PPOTrainer

from verl_plugins.tickets import reading_once

Metrics = dict[str, Any]
Stage = Callable[[KVBatchMeta, Metrics], KVBatchMeta]


class StepHooks(Protocol):
    """What Ballast adds to verl's step. A hook is handed verl's own stage, to call or not."""

    options: dict[str, dict[str, object]]  # by the name of a worker's method, what it is told beside the batch
    has_tokens: bool  # some token is left to train on

    def lay_out(self, batch: KVBatchMeta, metrics: Metrics, verls_stage: Stage) -> KVBatchMeta: ...

    def add_reference(self, batch: KVBatchMeta, metrics: Metrics, verls_stage: Stage) -> KVBatchMeta: ...

    def add_advantages(self, batch: KVBatchMeta, metrics: Metrics, verls_stage: Stage) -> KVBatchMeta: ...


class _WorkersWithOptions:
    """A worker group whose calls get the step's options. verl sets its own just before each call, from the config."""

    def __init__(self, workers: object, hooks: StepHooks) -> None:
        self.workers, self.hooks = workers, hooks

    def __getattr__(self, name: str) -> object:
        attribute = getattr(self.workers, name)
        if name not in self.hooks.options:
            return attribute

        def call(batch: KVBatchMeta) -> object:
            own = batch.select_keys(batch.keys)  # a copy, or one pass's options would reach the next
            own.extra_info.update(self.hooks.options[name])
            return attribute(own)

        return call


class VerlStages(PPOTrainer):
    """verl's stages under public names, and hooks where Ballast adds to them."""

    hooks: StepHooks
    ranks: dict[str, int]  # from `count_ranks`, once the workers have started

    def start_rollouts(self, prompts: TensorDict) -> None:
        self._submit_batch_to_rollout(prompts)

    def run_step(self, metrics: Metrics, hooks: StepHooks) -> None:
        """verl's own step."""
        self.hooks = hooks
        names = ("actor_rollout_wg", "ref_policy_wg", "critic_wg")
        groups = {name: getattr(self, name) for name in names if hasattr(self, name)}
        for name, workers in groups.items():
            setattr(self, name, _WorkersWithOptions(workers, hooks))
        try:
            self.step(metrics, self.timing_raw)
        finally:
            for name, workers in groups.items():
                setattr(self, name, workers)

    def count_ranks(self) -> dict[str, int]:
        """The data-parallel size of the `actor`, and of any `ref` and `critic` that has workers of its own."""
        meshes = {"actor": (self.actor_rollout_wg, "actor")}
        if self.use_reference_policy and not self.ref_in_actor:
            meshes["ref"] = (self.ref_policy_wg, "ref")
        if self.use_critic:
            meshes["critic"] = (self.critic_wg, "train")
        return {role: max(workers._query_dispatch_info(mesh)) + 1 for role, (workers, mesh) in meshes.items()}

    def restart_saved_rollouts(self) -> None:
        self._reissue_inflight_prompts()

    def weight_sync_metrics(self) -> Metrics:
        return self._consume_sync_metrics()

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

    def _balance_batch(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        return self.hooks.lay_out(batch, metrics, super()._balance_batch)

    def _compute_ref_log_prob(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        return self.hooks.add_reference(batch, metrics, super()._compute_ref_log_prob)

    def _compute_advantage(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        return self.hooks.add_advantages(batch, metrics, super()._compute_advantage)

    def _update_critic(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        return super()._update_critic(batch, metrics) if self.hooks.has_tokens else batch

    def _update_actor(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        return super()._update_actor(batch, metrics) if self.hooks.has_tokens else batch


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
