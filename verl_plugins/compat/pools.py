"""Difficulty pools were first a trainer of their own. A job that names it, or that it began, still runs on it."""

from pathlib import Path

from omegaconf import DictConfig, OmegaConf

WEIGHTS = "difficulty_pools.npy"


def keep_first_pools_trainer(config: DictConfig) -> None:
    trainer = config.trainer
    folder = Path(trainer.default_local_dir).expanduser()
    began = trainer.resume_mode == "auto" and any(folder.glob(f"global_step_*/{WEIGHTS}"))
    asks_for_pools = "DifficultyPools" in str(OmegaConf.select(config, "ballast.router.sampler._target_"))
    if trainer.v1.trainer_mode == "difficulty_pools" or (began and asks_for_pools):
        config.ballast.enable = False
        trainer.v1.trainer_mode = "${ballast_trainer:difficulty_pools,compat.pools_trainer}"
