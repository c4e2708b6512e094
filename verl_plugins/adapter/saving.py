"""Checkpoints: verl writes the weights, and Ballast chooses, commits and prunes them."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ..run import checkpoints
from ..run.best import BestPolicy
from ..run.lora import merge_adapter
from .seams import VerlStages


class Saver:
    def __init__(self, config: DictConfig) -> None:
        """Changes the config, so it comes before verl reads that."""
        trainer, section = config.trainer, config.actor_rollout_ref
        self._folder, self._keep = Path(trainer.default_local_dir), trainer.max_actor_ckpt_to_keep
        # verl would delete old weights before the new checkpoint is whole.
        trainer.max_actor_ckpt_to_keep = trainer.max_critic_ckpt_to_keep = None
        if "hf_model" not in section.actor.checkpoint.save_contents:
            section.actor.checkpoint.save_contents.append("hf_model")  # the best policy is a copy of it
        self._lora_scale = section.model.lora_rank and section.model.lora_alpha / section.model.lora_rank
        if trainer.resume_mode == "auto":
            found = checkpoints.complete(self._folder)
            trainer.resume_mode = "resume_path" if found else "disable"
            trainer.resume_from_path = str(found[-1]) if found else None
        resuming = trainer.resume_mode == "resume_path"
        self.resumed_state = checkpoints.read_state(Path(trainer.resume_from_path)) if resuming else None
        checkpoints.remove_unfinished(self._folder)
        self.best = BestPolicy(self._folder, resuming)
        self.pending: Path | None = None

    def write_weights(self, trainer: VerlStages) -> None:
        """Only while the rollout engine sleeps, because they share memory."""
        self.pending = checkpoints.begin(self._folder, trainer.global_steps)
        trainer.save_weights()
        if self._lora_scale:
            merge_adapter(self.pending / "actor" / "huggingface", self._lora_scale)

    def commit(self, state: dict[str, Any], shadow_success: float | None) -> None:
        assert self.pending
        if shadow_success is not None and self.best.is_beaten_by(shadow_success):
            self.best.keep(self.pending, checkpoints.step_of(self.pending), shadow_success)
        checkpoints.commit(self.pending, state, self._keep)
        self.pending = None
