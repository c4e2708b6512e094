"""Ballast's trainers: verl's stages and workers, in a loop that routes groups and owns its checkpoints."""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import transfer_queue as tq
from omegaconf import DictConfig
from tqdm import tqdm
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.trainer_base import register_trainer
from verl.trainer.ppo.v1.trainer_colocate_async import PPOTrainerColocateAsync
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils.debug import marked_timer
from verl.utils.skip import SkipManager
from verl.utils.tracking import Tracking, ValidationGenerationsLogger

from ..config import plain
from ..errors import BadInput, RunStopped
from ..report.refresher import ReportRefresher
from ..routing.ending import Ending
from ..routing.filling import Pipeline
from ..run import checkpoints, secrets
from ..run.folder import claim, is_full
from ..run.notices import warn
from ..run.prompt import describe_prompt
from ..run.supervisor import Supervisor
from ..settings import Settings
from . import shadow
from .dataset import TicketDataset, catalog_of, collate_shadow, fingerprint, refuse_overlap
from .loss import WorkerLoss
from .order import stock_order
from .queue import GroupQueue, read_text, read_trained
from .saving import Saver
from .seams import Metrics, VerlStages
from .update import update
from .watchdog import Watchdog, queue_actors

MIN_SHADOW_TASKS = 100
VAL_ONLY = "val_only"
PROGRESS = {"success": "ballast/success", "shadow": "ballast/shadow/success", "kl": "ballast/kl"}


class BallastTrainer(VerlStages):
    def __init__(self, config: DictConfig) -> None:
        self._shown = secrets.reveal(config)
        self.settings = Settings.parse(plain(config.ballast))
        self.folder = Path(config.trainer.default_local_dir)
        # verl takes every other name for asynchronous, and then runs a queue that the router replaces in both modes.
        config.trainer.v1.trainer_mode = "sync"
        self._lock = claim(self.folder)
        self.saver = Saver(config, describe_prompt(self.settings))
        super().__init__(config)
        self.replay_buffer = shadow.ShadowBuffer()

    def pipeline(self) -> Pipeline | None:
        return None

    def on_data_ready(self) -> None:
        prompt_key = self.config.data.prompt_key
        if isinstance(self.val_dataset, TicketDataset):
            self.val_dataset.drop_unrunnable()
        self.val_dataloader.collate_fn = collate_shadow
        if self.config.trainer.test_freq > 0:
            refuse_overlap(self.train_dataset, self.val_dataset, prompt_key)
            if len(self.val_dataset) < MIN_SHADOW_TASKS:
                warn(f"the shadow set has {len(self.val_dataset)} tasks; under {MIN_SHADOW_TASKS}, noise hides faults")
            self.saver.best.measure_on(f"{fingerprint(self.val_dataset, prompt_key)} {self.settings.scoring.success:g}")
        self._catalog = catalog_of(self.train_dataset, prompt_key)
        if not self.total_training_steps:
            raise BadInput("there are fewer tasks than data.train_batch_size: set trainer.total_training_steps")

    def fit(self, agent_loop_manager: Any) -> None:
        self._prepare(agent_loop_manager)
        supervisor = self.supervisor
        try:
            with self._watchdog.naming_deaths():
                self._train_to_the_end()
        except RunStopped as stop:
            supervisor.ending = Ending(*str(stop).split(": ", 1))
        except Exception as error:
            if is_full(self.folder, error):
                raise self._disk_full() from error
            raise
        finally:
            self._watchdog.close()
        self.on_train_end()
        self.finish_dumps()
        supervisor.finish(self.global_steps)
        self._report.finish()
        if (ending := supervisor.ending) and ending.cause != "mastered":
            raise RunStopped(f"{ending.cause}: {ending.message}")
        print(f"ballast: {f'mastered: {ending.message}. ' if ending else ''}The run is in {self.folder}")

    def _disk_full(self) -> RunStopped:
        with suppress(OSError):  # there may be no room even to mend verl's tracker
            checkpoints.remove_unfinished(self.folder)
        kept = checkpoints.complete(self.folder)
        resume = f"resume from {kept[-1].name}, which is whole" if kept else "start over"
        return RunStopped(f"disk_full: the disk of {self.folder} is full. Free some space and launch again to {resume}")

    def _train_to_the_end(self) -> None:
        trainer = self.config.trainer
        if self.global_steps == 0 and (trainer.val_only or trainer.val_before_train):
            metrics = shadow.evaluate(self, self.settings.scoring.success)
            self.supervisor.review(0, metrics)
            self._log(metrics)
        elif trainer.val_only:
            self.logger.log(shadow.evaluate(self, self.settings.scoring.success), self.global_steps)
        last_step = self.global_steps if trainer.val_only else self.total_training_steps
        shown: dict[str, str] = {}
        with tqdm(total=last_step, initial=self.global_steps, desc="Training") as progress:
            while self.global_steps < last_step and self.supervisor.ending is None:
                self.global_steps += 1
                metrics = self._run_step()
                shown |= {label: f"{metrics[name]:.3f}" for label, name in PROGRESS.items() if name in metrics}
                progress.set_postfix(shown, refresh=False)
                progress.update()

    def _prepare(self, agent_loop_manager: Any) -> None:
        config, settings = self.config, self.settings
        self.agent_loop_manager = agent_loop_manager
        SkipManager.init(config)
        names = (config.trainer.project_name, config.trainer.experiment_name)
        shown = secrets.for_display(config, self._shown)
        self.logger = Tracking(*names, config.trainer.logger, shown)
        self.validation_generations_logger = ValidationGenerationsLogger(*names)
        self.prev_step_profile = False
        self.curr_step_profile = self.global_steps + 1 in (config.global_profiler.steps or ())
        self.actor_rollout_wg.set_loss_fn(WorkerLoss.from_config(config, settings))
        self.train_dataloader.next_iter_state = None  # it is never read, and may not fit today's tasks
        patience_s = 2 * (settings.episode.generation_timeout_s + settings.scoring.timeout_s)
        self._watchdog = Watchdog(
            {
                "a rollout worker": agent_loop_manager.agent_loop_workers,
                "a rollout engine": [each.server_handle for each in self.llm_server_manager.get_replicas()],
                "a reward worker": self.get_reward_handles() or [],
                "the trajectory queue": queue_actors(),
            }
        )
        self.replay_buffer.watch(self._watchdog.check, patience_s)
        in_waves, size = settings.deterministic and self.pipeline() is None, config.actor_rollout_ref.rollout.n
        self.queue = GroupQueue(
            self.train_dataset, self.start_rollouts, size, patience_s, in_waves, self._watchdog.check
        )
        logs = self.folder
        if config.trainer.val_only and self.saver.leaves_history:
            logs /= VAL_ONLY  # to measure another checkpoint is no rollback
        else:
            self.saver.start_history()
        self.supervisor = Supervisor(
            settings,
            self._catalog,
            self.queue,
            config.data.train_batch_size,
            logs,
            self.pipeline(),
            partial(stock_order, config.data, self.train_dataset),
            self.global_steps,
            self.saver.resumed_state,
            Settings.parse(shown["ballast"]),
        )
        self._report = ReportRefresher(logs, settings.monitors.report_every_s)

    def _run_step(self) -> Metrics:
        trainer, step, supervisor = self.config.trainer, self.global_steps, self.supervisor
        metrics: Metrics = {"training/global_step": step}
        self.timing_raw: dict[str, float] = {}
        with marked_timer("step", self.timing_raw):
            self.on_step_begin()
            self.start_profiling()
            batch = self._train(metrics)
            self.stop_profiling()
            if supervisor.ending or self._is_due(trainer.save_freq):
                with marked_timer("save_checkpoint", self.timing_raw):
                    self.saver.write_weights(self)
            self.on_step_end()
        if self._is_due(trainer.test_freq) or (supervisor.ending and supervisor.ending.cause == "mastered"):
            with marked_timer("testing", self.timing_raw):
                metrics |= shadow.evaluate(self, self.settings.scoring.success)
        if batch:
            self.add_verl_metrics(batch, metrics, epoch=(step - 1) // max(self.steps_per_epoch, 1))
            tq.kv_clear(batch.keys, batch.partition_id)
        supervisor.review(step, metrics)
        self._log_and_commit(metrics)
        return metrics

    def _log_and_commit(self, metrics: Metrics) -> None:
        """The commit comes last, so that a resumed run finds this step in its logs."""
        success = metrics.get("ballast/shadow/success")
        if not self.saver.pending and (self.supervisor.ending or self.saver.best.is_beaten_by(success)):
            self.on_sample_end()  # puts the rollout engine to sleep
            self.saver.write_weights(self)
            self.on_step_end()
        self.timing_raw["monitors"] = self.supervisor.seconds
        self._log(metrics | {f"timing_s/{name}": seconds for name, seconds in self.timing_raw.items()})
        if self.saver.pending:
            self.saver.commit(self.supervisor.state_dict(), success)

    def _train(self, metrics: Metrics) -> KVBatchMeta | None:
        with marked_timer("gen", self.timing_raw):
            self.on_sample_begin()
            before = self._routing_clock()
            filled, found = self.supervisor.fill(self.global_steps)
            self.timing_raw["routing"] = self._routing_clock() - before
            self.on_sample_end()
        metrics.update(found, **{"ballast/queued_rows": self.queue.rows})
        if not filled.train:
            return None
        sample = filled.train[self.global_steps % len(filled.train)]
        keys = [each.keys[-1] for each in sample.rollouts if each.verdict.reward is not None]
        with self.supervisor.timed():
            texts = read_text(keys, self.tokenizer)  # before the update rewrites the mask that tells the speakers apart
        rollouts = [each for group in filled.train for each in group.rollouts if each.verdict.reward is not None]
        batch = update(self, self.queue.take(rollouts), rollouts, self.settings, self.supervisor.beta.beta, metrics)
        with self.supervisor.timed():
            self.supervisor.journal.write_sample(self.global_steps, sample, lambda _: texts, read_trained(keys))
        self.supervisor.observe_update(metrics)
        return batch

    def _routing_clock(self) -> float:
        """Stands still for rollouts and monitors."""
        return time.perf_counter() - self.queue.rollout_seconds - self.supervisor.seconds

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.global_steps % every == 0 or self.global_steps >= self.total_training_steps)

    def _log(self, metrics: Metrics) -> None:
        self.logger.log(data=metrics, step=self.global_steps)
        self.supervisor.seconds = 0.0  # writing this step's line counts towards the next
        with self.supervisor.timed():
            self.supervisor.journal.write_metrics(self.global_steps, metrics)
            self._report.refresh_if_due()


@register_trainer("ballast_sync")
class BallastSyncTrainer(BallastTrainer, PPOTrainerSync):
    pass


@register_trainer("ballast_colocate_async")
class BallastAsyncTrainer(BallastTrainer, PPOTrainerColocateAsync):
    def pipeline(self) -> Pipeline:
        v1 = self.config.trainer.v1
        waits = v1.sampler.max_off_policy_strategy == "wait"
        return Pipeline(v1.colocate_async.num_warmup_batches, v1.sampler.max_off_policy_threshold, waits)
