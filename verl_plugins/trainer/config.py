"""Makes Ballast's configs visible to Hydra. verl loads this in every process, so it imports little."""

import importlib
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

PACKAGE = Path(__file__).parents[1]


class BallastSearchPath(SearchPathPlugin):
    """Offers Hydra the recipes, and the defaults of `Settings` as the config `ballast_defaults`."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        from verl_plugins.settings import Settings

        ConfigStore.instance().store("ballast_defaults", {"ballast": Settings().model_dump()}, package="_global_")
        search_path.append(provider="ballast", path="pkg://verl_plugins.conf")


def register() -> None:
    """Adds Ballast's configs to Hydra's search path, and the resolvers that they use."""
    if BallastSearchPath not in Plugins.instance().discover(SearchPathPlugin):
        Plugins.instance().register(BallastSearchPath)
    OmegaConf.register_new_resolver("ballast_file", lambda relative: str(PACKAGE / relative), replace=True)
    OmegaConf.register_new_resolver("ballast_ceiling", lambda *numbers: max(numbers), replace=True)
    OmegaConf.register_new_resolver("ballast_positive", lambda number: number > 0, replace=True)
    OmegaConf.register_new_resolver("ballast_job_kl", _first_beta, replace=True)
    OmegaConf.register_new_resolver("ballast_sum", lambda *numbers: sum(numbers), replace=True)
    OmegaConf.register_new_resolver("ballast_trainer", _trainer_name, replace=True)


def plain(node: object) -> Any:
    """Turns a config node into plain, resolved data."""
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node


def has_own_manager(config: DictConfig) -> bool:
    """Tells whether the job brings its own manager of agent loops."""
    manager = config.actor_rollout_ref.rollout.agent.get("agent_loop_manager_class")
    return bool(manager) and not manager.startswith("verl_plugins.")


def job_kl_coefficient(config: DictConfig) -> float:
    """Returns the coefficient of the loss, or else that of the reward, or 0 for a job with no KL term."""
    if OmegaConf.select(config, "actor_rollout_ref.actor.use_kl_loss"):
        return float(config.actor_rollout_ref.actor.kl_loss_coef)
    if OmegaConf.select(config, "algorithm.use_kl_in_reward"):
        return float(config.algorithm.kl_ctrl.kl_coef)
    return 0.0


def sequence_parallel_size(config: DictConfig) -> int:
    """Returns Ulysses' size, under any of the keys that verl reads it from."""
    keys = (
        "ulysses_sequence_parallel_size",
        "fsdp_config.ulysses_sequence_parallel_size",
        "veomni.ulysses_parallel_size",
    )
    return max(OmegaConf.select(config.actor_rollout_ref.actor, key) or 1 for key in keys)


def _first_beta(*, _root_: DictConfig) -> float:
    from verl_plugins.settings import KlSettings

    actor: Any = OmegaConf.to_container(_root_.actor_rollout_ref.actor) if "actor_rollout_ref" in _root_ else {}
    follows_beta = "ballast.kl.beta" in str(actor.get("kl_loss_coef"))  # and so beta cannot follow it
    return KlSettings().beta if follows_beta else job_kl_coefficient(_root_)


def _trainer_name(mode: str) -> str:
    """Importing the trainer when its name is read keeps other runs free of it, and shows its import errors."""
    importlib.import_module("verl_plugins.trainer.loop")
    return f"ballast_{mode}"
