"""Runs in `main_ppo` before Ray starts: checks the config, and selects Ballast's trainer."""

import sys
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import BadInput
from ..preflight import check_config
from .cpu import forking

MODES = ("sync", "colocate_async")


class Launch(Callback):
    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            prepare(config)
            _fork_workers(config)
        except (BadInput, OmegaConfBaseException) as error:
            # Hydra turns a callback's exception into a warning and carries on; only an exit stops it.
            print("ballast:", str(error).split("\n    full_key")[0], file=sys.stderr)
            raise SystemExit(2) from None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        raise SystemExit("ballast: --multirun would skip Ballast's checks and trainer: launch each run by itself")


def prepare(config: DictConfig) -> None:
    settings, warnings = check_config(config)
    for warning in warnings:
        print(f"ballast: warning: {warning}", file=sys.stderr)
    config.trainer.default_local_dir = str(Path(config.trainer.default_local_dir).expanduser().absolute())
    if config.reward.custom_reward_function.path or config.reward.reward_model.enable:
        config.reward.num_workers = config.reward.num_workers or 1  # a sandbox recipe starts none
    reference, rollout = config.actor_rollout_ref.ref, config.actor_rollout_ref.rollout
    if not (reference.log_prob_micro_batch_size or reference.log_prob_micro_batch_size_per_gpu):
        # A job that had no reference policy before Ballast never set this.
        reference.log_prob_micro_batch_size_per_gpu = rollout.log_prob_micro_batch_size_per_gpu
    # Users name verl's own modes, as they would without Ballast.
    mode = config.trainer.v1.trainer_mode
    if settings.enable and mode not in MODES:
        raise BadInput(f"trainer.v1.trainer_mode={mode} is not supported: choose {' or '.join(MODES)}")
    config.trainer.v1.trainer_mode = f"${{ballast_trainer:{mode}}}" if settings.enable else mode


def _fork_workers(config: DictConfig) -> None:
    runtime = OmegaConf.select(config, "ray_kwargs.ray_init.runtime_env") or {}
    if config.trainer.device == "cpu" and config.ballast.cpu.fork_workers and not runtime.get("py_executable"):
        executable = forking.start(dict(runtime.get("env_vars") or {}))
        OmegaConf.update(config, "ray_kwargs.ray_init.runtime_env.py_executable", executable, force_add=True)
