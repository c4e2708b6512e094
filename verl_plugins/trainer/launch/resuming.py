"""A run that resumes keeps the method that it was started with, whatever today's defaults are."""

from collections.abc import Iterable
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from verl_plugins.run import checkpoints, read_document
from verl_plugins.run.logs import SETTINGS
from verl_plugins.run.migrate import migrate_settings
from verl_plugins.settings import Settings
from verl_plugins.trainer.config import PACKAGE

# The settings of the method that a release, or one of its recipes, has given another value.
METHOD = {
    "router": (
        *("trained_rollouts", "pick", "replay_share", "min_credit", "needs_success", "unlock_rate"),
        *("failure_weight", "priority_exponent", "explore", "budget", "min_fill", "shrink_short", "reuse_steps"),
    ),
    "advantage": ("favour_hard",),
    "kl": ("min_beta", "target"),
}


def keep_method(config: DictConfig, config_name: str, overrides: Iterable[str]) -> dict[str, tuple[object, object]]:
    """Gives the stored run's value to each setting of the method that the user has not chosen anew.

    The user's choices are those on the command line, and those that a config of their own moves off the default.
    Returns what changed, before and after, by dotted key.
    """
    stored = _stored_settings(config.trainer)
    if not stored:
        return {}
    defaults = Settings().model_dump()
    named = {override.lstrip("+").partition("=")[0] for override in overrides}
    is_our_recipe = (PACKAGE / "conf" / f"{config_name.removesuffix('.yaml')}.yaml").is_file()
    changed = {}
    for section, names in METHOD.items():
        for name in names:
            key = f"ballast.{section}.{name}"
            value = stored[section][name]
            today = OmegaConf.select(config, key)
            is_default = today == defaults[section][name]
            if value != today and key not in named and (is_default or is_our_recipe):
                OmegaConf.update(config, key, value)
                changed[key] = (today, value)
    return changed


def _stored_settings(trainer: DictConfig) -> dict[str, dict[str, object]]:
    """Returns the settings of the run whose checkpoint the job resumes from, if there is one."""
    folder = Path(trainer.default_local_dir).expanduser()
    if trainer.resume_mode == "resume_path":
        folder = Path(trainer.resume_from_path or "").expanduser().absolute().parent
    elif trainer.resume_mode != "auto" or not checkpoints.complete(folder):
        return {}
    saved = migrate_settings(read_document(folder / SETTINGS).get("ballast", {}))
    if not saved.get("router"):
        return {}
    method = Settings.parse({section: saved.get(section, {}) for section in METHOD})
    return {section: getattr(method, section).model_dump() for section in METHOD}
