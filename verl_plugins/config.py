"""Makes Ballast's configs visible to Hydra. verl loads this in every process, so it imports little."""

import importlib
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

PACKAGE = Path(__file__).parent


class BallastSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        from .settings import Settings

        ConfigStore.instance().store("ballast_defaults", {"ballast": Settings().model_dump()}, package="_global_")
        search_path.append(provider="ballast", path="pkg://verl_plugins.conf")


def register() -> None:
    if BallastSearchPath not in Plugins.instance().discover(SearchPathPlugin):
        Plugins.instance().register(BallastSearchPath)
    OmegaConf.register_new_resolver("ballast_file", lambda relative: str(PACKAGE / relative), replace=True)
    OmegaConf.register_new_resolver("ballast_not", lambda flag: not flag, replace=True)
    OmegaConf.register_new_resolver("ballast_floor", lambda floor, start: min(floor, start or floor), replace=True)
    OmegaConf.register_new_resolver("ballast_sum", lambda *numbers: sum(numbers), replace=True)
    OmegaConf.register_new_resolver("ballast_trainer", _trainer_name, replace=True)


def plain(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node


def _trainer_name(mode: str) -> str:
    """Importing the trainer when its name is read keeps other runs free of it, and shows its import errors."""
    importlib.import_module(f"verl_plugins.adapter.{mode if mode == 'difficulty_pools' else 'trainer'}")
    return f"ballast_{mode}"
