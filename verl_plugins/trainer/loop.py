"""Ballast's trainer: verl's stages and workers, in a loop that keeps the logs and owns the checkpoints.

verl builds it, calls `on_data_ready`, starts the workers, and calls `fit`. One step is `_run_step`.
"""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.trainer.ppo.v1.replay_buffer import DAPO_FILTERED_REWARD_COUNTS_KEY
from verl.trainer.ppo.v1.trainer_base import register_trainer
from verl.trainer.ppo.v1.trainer_colocate_async import PPOTrainerColocateAsync
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils.debug import marked_timer
from verl.utils.skip import SkipManager
from verl.utils.tracking import DapoFilteredRewardTableLogger, Tracking, ValidationGenerationsLogger

from verl_plugins.errors import BadInput, RunStopped
from verl_plugins.monitors.ending import Ending
from verl_plugins.routing import Pipeline
from verl_plugins.run import checkpoints, claim, is_full, secrets, warn
from verl_plugins.run.export import describe_prompt
from verl_plugins.run.migrate import migrate_pools
from verl_plugins.run.report import ReportRefresher
from verl_plugins.settings import Settings
from verl_plugins.trainer.buffers import Buffer, RouterBuffer, WatchedBuffer
from verl_plugins.trainer.config import plain
from verl_plugins.trainer.dataset import NumberedDataset, TicketDataset, collate_shadow, stock_order
from verl_plugins.trainer.loss import ActorLoss
from verl_plugins.trainer.queue import GroupQueue, Waiter
from verl_plugins.trainer.reuse import RecentRows
from verl_plugins.trainer.rollout.setup import splitter_for_other_loops
from verl_plugins.trainer.saving import Saver
from verl_plugins.trainer.shadow import ShadowEvaluation, assured_success
from verl_plugins.trainer.state import RunState
from verl_plugins.trainer.step import Step
from verl_plugins.trainer.tasks import catalog_of, fingerprint, refuse_overlap, scoring_fingerprint
from verl_plugins.trainer.verl_internals import Metrics, VerlStages
from verl_plugins.trainer.watchdog import Watchdog, actors_of, queue_actors

MIN_SHADOW_TASKS = 100
VAL_ONLY = "val_only"  # the folder, within a run, for the logs of a launch that only evaluates
PROGRESS = {"success": "ballast/success", "shadow": "ballast/shadow/success", "kl": "ballast/kl"}


class BallastTrainer(VerlStages):
    """Runs a job with the plugins that its plan has turned on."""

    mode = "sync"
    global_steps: int
    train_dataloader: StatefulDataLoader
    run: RunState

    def __init__(self, config: DictConfig) -> None:
        self._secrets_shown = secrets.reveal(config)
        self.settings = Settings.parse(plain(config.ballast))
        self.folder = Path(config.trainer.default_local_dir)
        self._routes = self.settings.runs("router")
        self._monitors = self.settings.runs("monitors")
        # verl takes every other name for asynchronous, and then runs a queue that the router replaces in both modes.
        config.trainer.v1.trainer_mode = "sync" if self._routes else self.mode
        self._lock = claim(self.folder)
        self._saver = Saver(config, describe_prompt(self.settings))
        super().__init__(config)
        self._shadow = ShadowEvaluation(self, self.settings.scoring)

    def on_data_ready(self) -> None:
        prompt_key = self.config.data.prompt_key
        if isinstance(self.val_dataset, TicketDataset):
            self.val_dataset.drop_unrunnable()
        self.val_dataloader.collate_fn = collate_shadow
        vars(self.train_dataloader)["dataset"] = NumberedDataset(self.train_dataset)  # the loader refuses assignment
        if self.config.trainer.test_freq > 0 and self._monitors:
            refuse_overlap(self.train_dataset, self.val_dataset, prompt_key)
            if len(self.val_dataset) < MIN_SHADOW_TASKS:
                warn(f"the shadow set has {len(self.val_dataset)} tasks; under {MIN_SHADOW_TASKS}, noise hides faults")
            shadow_set = fingerprint(self.val_dataset, prompt_key)
            self._saver.best.measure_on(f"{shadow_set} {self.settings.scoring.success:g}")
        self._catalog = catalog_of(self.train_dataset, prompt_key)
        if not self.total_training_steps:
            raise BadInput("there are fewer tasks than data.train_batch_size: set trainer.total_training_steps")

    def fit(self, agent_loop_manager: AgentLoopManagerTQ) -> None:
        self.agent_loop_manager = agent_loop_manager
        self._set_up()
        try:
            with self._watchdog.naming_deaths():
                self._evaluate_before_training()
                self._train()
        except RunStopped as stop:
            self.run.ending = Ending(stop.cause, stop.diagnosis)
        except Exception as error:
            if is_full(self.folder, error):
                raise self._disk_full() from error
            raise
        finally:
            self._watchdog.close()
        self._finish()

    def pipeline(self) -> Pipeline | None:
        """Says how far rollouts run ahead of the updates."""
        return None

    def prepare_step(self) -> Metrics:
        return {} if self._routes else super().prepare_step()  # the router starts its own tasks

    # Training.

    def _evaluate_before_training(self) -> None:
        trainer = self.config.trainer
        if self.global_steps == 0 and (trainer.val_only or trainer.val_before_train):
            metrics = self._shadow.run(self._waiter)
            self.run.review(0, metrics)
            self._log(metrics)
        elif trainer.val_only:
            self.logger.log(self._shadow.run(self._waiter), self.global_steps)

    def _train(self) -> None:
        if self.config.trainer.val_only:
            return
        first_step = self.global_steps + 1
        shown: dict[str, str] = {}
        with tqdm(total=self.total_training_steps, initial=self.global_steps, desc="Training") as progress:
            while self.global_steps < self.total_training_steps and not self.run.ending:
                self.global_steps += 1
                SkipManager.set_step(self.global_steps)
                if self.global_steps == first_step:
                    self.restart_saved_rollouts()
                    self.on_train_begin()
                metrics = self._run_step()
                shown |= {label: f"{metrics[name]:.3f}" for label, name in PROGRESS.items() if name in metrics}
                progress.set_postfix(shown, refresh=False)
                progress.update()

    def _run_step(self) -> Metrics:
        trainer = self.config.trainer
        self.timing_raw: dict[str, float] = {}
        step = Step(self, self.run, self._buffer, self._recent, self._splitter)
        with marked_timer("step", self.timing_raw):
            self.on_step_begin()
            self.start_profiling()
            if self.settings.runs("adaptive_kl") and not self.config.actor_rollout_ref.actor.use_kl_loss:
                self.kl_ctrl_in_reward.value = self.run.beta.beta
            metrics = step.run()
            self.run.record_update(metrics)
            self.stop_profiling()
            if self.run.ending or self._is_due(trainer.save_freq):
                with marked_timer("save_checkpoint", self.timing_raw):
                    self._saver.write_weights(self)
            self.on_step_end()
            metrics |= self.weight_sync_metrics()
        if self._is_due(trainer.test_freq) or self.run.is_mastered:
            with marked_timer("testing", self.timing_raw):
                metrics |= self._shadow.run(self._waiter)
        step.finish(metrics, epoch=(self.global_steps - 1) // max(self.steps_per_epoch, 1))
        filtered_rewards = metrics.pop(DAPO_FILTERED_REWARD_COUNTS_KEY, None)
        if filtered_rewards:
            self._dapo_logger.log(trainer.logger, filtered_rewards, self.global_steps)
        self.run.review(self.global_steps, metrics)
        self._log_and_commit(metrics)
        return metrics

    def _is_due(self, every: int) -> bool:
        if every <= 0:
            return False
        return self.global_steps % every == 0 or self.global_steps >= self.total_training_steps

    def _log_and_commit(self, metrics: Metrics) -> None:
        """Commits the step's checkpoint last, so that a resumed run finds this step in its logs."""
        if self.run.ending and not self._saver.pending:  # a monitor has stopped the run
            self.on_sample_end()  # puts the rollout engine to sleep
            self._saver.write_weights(self)
            self.on_step_end()
        self.timing_raw["monitors"] = self.run.monitoring_seconds
        self._log(metrics | {f"timing_s/{name}": seconds for name, seconds in self.timing_raw.items()})
        if self._saver.pending:
            self._recent.save(self._saver.pending, self.global_steps)
            self._saver.commit(self.run.state_dict(), assured_success(metrics))

    def _log(self, metrics: Metrics) -> None:
        self.logger.log(data=metrics, step=self.global_steps)
        self.run.monitoring_seconds = 0.0  # writing this step's line counts towards the next
        with self.run.monitoring():
            self.run.logs.write_metrics(self.global_steps, metrics)
            if self._monitors:
                self._report.refresh_if_due()

    # The end.

    def _finish(self) -> None:
        self.on_train_end()
        self.finish_dumps()
        self.run.finish(self.global_steps)
        if self._monitors:
            self._report.finish()
        ending = self.run.ending
        if ending is None:
            print(f"ballast: The run is in {self.folder}")
        elif self.run.is_mastered:
            print(f"ballast: mastered: {ending.message}. The run is in {self.folder}")
        else:
            raise RunStopped(ending.cause, ending.message)

    def _disk_full(self) -> RunStopped:
        with suppress(OSError):  # there may be no room even to correct verl's tracker
            checkpoints.remove_unfinished(self.folder)
        kept = checkpoints.complete(self.folder)
        resume = f"resume from {kept[-1].name}, which is whole" if kept else "start over"
        advice = f"Free some space and launch again to {resume}"
        return RunStopped("disk_full", f"the disk of {self.folder} is full. {advice}")

    # Setting up, once verl's workers are running.

    def _set_up(self) -> None:
        shown_config = secrets.for_display(self.config, self._secrets_shown)
        self._set_up_verl(shown_config)
        if any(self.settings.runs(plugin) for plugin in ("call_ratio", "adaptive_kl", "router")):
            self.actor_rollout_wg.set_loss_fn(ActorLoss.from_config(self.config, self.settings))
        self.ranks = self.count_ranks()
        self._splitter = splitter_for_other_loops(self.config, self.settings, self.tokenizer)
        self._watchdog = self._start_watchdog()
        patience_s = 2 * (self.settings.episode.generation_timeout_s + self.settings.scoring.timeout_s)
        self._waiter = Waiter(self._watchdog.check, patience_s)

        logs_folder = self.folder
        if self.config.trainer.val_only and self._saver.leaves_history:
            logs_folder /= VAL_ONLY  # to measure another checkpoint is no rollback
        else:
            self._saver.start_history()
        self.run = RunState(self.settings, self._catalog, logs_folder, self.global_steps, self._saved_state())
        self.run.write_settings(Settings.parse(shown_config["ballast"]))
        self._report = ReportRefresher(logs_folder, self.settings.monitors.report_every_s)
        self._buffer: Buffer = self._install_router() if self._routes else WatchedBuffer(self, self.run)
        self._recent = self._recent_rows(shown_config)

    def _set_up_verl(self, shown_config: dict[str, Any]) -> None:
        """Does what verl's own `fit` does before its first step."""
        trainer = self.config.trainer
        SkipManager.init(self.config)
        names = (trainer.project_name, trainer.experiment_name)
        self.logger = Tracking(*names, trainer.logger, shown_config)
        self.validation_generations_logger = ValidationGenerationsLogger(*names)
        self._dapo_logger = DapoFilteredRewardTableLogger(*names)
        self.prev_step_profile = False
        self.curr_step_profile = self.global_steps + 1 in (self.config.global_profiler.steps or ())

    def _start_watchdog(self) -> Watchdog:
        engines = [replica.server_handle for replica in self.llm_server_manager.get_replicas()]
        actors = {
            "a rollout worker": actors_of(self.agent_loop_manager),
            "a rollout engine": engines,
            "a reward worker": self.get_reward_handles() or [],
            "the trajectory queue": queue_actors(),
        }
        return Watchdog(actors)

    def _saved_state(self) -> dict[str, Any]:
        """Returns Ballast's state at the checkpoint. Of one that verl wrote alone, little is known but its step."""
        if self._saver.resumed_state:
            return self._saver.resumed_state
        state = {"groups_seen": self.global_steps * self.config.data.train_batch_size}
        checkpoint = self.config.trainer.resume_from_path
        if checkpoint and self.global_steps:
            state |= migrate_pools(Path(checkpoint), self._catalog.ids, self.settings.seed)
        return state

    def _recent_rows(self, shown_config: dict[str, Any]) -> RecentRows:
        router = self.settings.router
        if not (self._routes and router.reuse_steps):
            return RecentRows(0, self.settings.tis.cap)
        scoring = scoring_fingerprint(self.train_dataset, shown_config)
        recent = RecentRows(router.reuse_steps, self.settings.tis.cap, scoring)
        if self._saver.resumed_state:
            recent.load(Path(self.config.trainer.resume_from_path))
        return recent

    def _install_router(self) -> RouterBuffer:
        """Puts the router in the place of verl's data loader and replay buffer."""
        self.train_dataloader.next_iter_state = None  # it is never read, and may not fit today's tasks
        pipeline = self.pipeline()
        group_size = self.config.actor_rollout_ref.rollout.n
        in_waves = self.settings.deterministic and pipeline is None
        queue = GroupQueue(self.train_dataset, self.start_rollouts, group_size, self._waiter, in_waves)
        order = partial(stock_order, self.config.data, self.train_dataset)
        filler = self.run.batch_filler(queue, self.config.data.train_batch_size, pipeline, order)
        buffer = RouterBuffer(self, self.run, queue, filler)
        self.replay_buffer = buffer
        return buffer


@register_trainer("ballast_sync")
class BallastSyncTrainer(BallastTrainer, PPOTrainerSync):
    """Rollouts and updates take turns."""


@register_trainer("ballast_colocate_async")
class BallastAsyncTrainer(BallastTrainer, PPOTrainerColocateAsync):
    """The next batch's rollouts are under way when a step's update begins."""

    mode = "colocate_async"

    def on_train_begin(self) -> None:
        if not self._routes:  # the router starts its own batches ahead
            super().on_train_begin()

    def pipeline(self) -> Pipeline:
        options = self.config.trainer.v1
        return Pipeline(
            batches_ahead=options.colocate_async.num_warmup_batches,
            max_staleness=options.sampler.max_off_policy_threshold,
            wait_for_stale=options.sampler.max_off_policy_strategy == "wait",
        )
