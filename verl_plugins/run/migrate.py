"""Brings what an earlier release stored up to today's form."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

POOL_WEIGHTS = "difficulty_pools.npy"
_DEGRADED_SERVER = "verl_plugins.recipes.faults:DegradedServer"


def migrate_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Takes and returns the `ballast` section of a run's settings.json."""
    settings = copy.deepcopy(stored)
    if "thrift" in settings:
        settings["rollout"] = settings.pop("thrift")
    tau = {name: value for name, value in settings.pop("tau", {}).items() if value}
    if tau:
        settings.setdefault("domain", {}).setdefault("options", {}).update(tau)
    cpu = settings.get("cpu", {})
    faults = {name: cpu.pop(name) for name in ("weight_lag", "weight_bits") if name in cpu}
    if any(faults.values()):
        cpu["server"] = {"target": _DEGRADED_SERVER, **faults}
    router = settings.get("router", {})
    for old, new in (("hope", "failure_weight"), ("focus", "priority_exponent")):
        if old in router:
            router[new] = router.pop(old)
    if router and "pick" not in router:  # format 1 has neither key, and behaved as with these values
        router["min_credit"] = 0.0
        if router.get("trained_rollouts"):
            router["pick"] = "best"
    if router:
        router.setdefault("reuse_steps", 0)
    return settings


def migrate_pools(checkpoint: Path, task_ids: Sequence[str], seed: int) -> dict[str, Any]:
    """Returns Ballast's state for a checkpoint of `+baseline=pools` that holds only a weight for each task."""
    if not (checkpoint / POOL_WEIGHTS).is_file():
        return {}
    weights = dict(zip(task_ids, np.load(checkpoint / POOL_WEIGHTS).tolist(), strict=False))
    sampler = {"weights": weights, "rng": np.random.default_rng(seed).bit_generator.state}
    return {"parts": {"ballast.router.sampler DifficultyPools": sampler}}
