"""From a batch's rewards and log-probs to what the loss needs: mask, call ids, importance weights and advantages."""

from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from verl.protocol import DataProto
from verl.trainer.ppo.core_algos import FixedKLController
from verl.trainer.ppo.ray_trainer import apply_kl_penalty, compute_advantage
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask
from verl.utils.debug.metrics import calculate_debug_metrics

from ...objective.advantages import GroupAdvantages, group_advantages, odds_of_failure
from ...objective.importance import truncated_weights, weight_metrics
from ...objective.spans import call_ids_from_spans
from ...plugins.builtin import verl_level
from ...routing.group import THRESHOLD_SLACK
from ...routing.rollouts import Spans
from ...run.metrics import prefixed
from ...settings import Settings
from .loss import SeenLogProbs

LOG_PROBS = ("old_log_probs", "rollout_log_probs", "ref_log_prob")


def compute_targets(
    data: dict[str, Tensor],
    keys: list[str],
    spans: list[Spans],
    config: DictConfig,
    settings: Settings,
    beta: float,
    kl_controller: FixedKLController | None = None,
    best_only: bool = False,
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """`data` holds padded [rows, response tokens] tensors; `keys` and `spans` have one entry per row.

    A KL in the reward is weighed by verl's `kl_controller`, or without one by `beta`.
    With `best_only`, each rollout is the best of its group, and has an advantage of 1.
    """
    generated = data["response_mask"].bool()
    data = _on_generated_tokens(data)
    targets = {"call_ids": _call_ids(spans, generated), "response_mask": data["response_mask"]}
    metrics: dict[str, float] = {}
    rewards = data["rm_scores"]
    if config.algorithm.use_kl_in_reward:
        controller = kl_controller or SimpleNamespace(value=beta, update=lambda **_: None)
        scored = DataProto.from_dict({**data, "token_level_scores": rewards})
        scored, metrics = apply_kl_penalty(scored, controller, config.algorithm.kl_penalty)
        rewards = targets["token_level_rewards"] = scored.batch["token_level_rewards"]
    if {"old_log_probs", "rollout_log_probs"} <= data.keys() and not config.algorithm.rollout_correction.bypass_mode:
        metrics |= _correct(data, targets, config.algorithm.rollout_correction, settings)
    masked_whole = generated.any(1) & ~targets["response_mask"].any(1)
    if best_only:
        targets["advantages"] = targets["returns"] = targets["response_mask"].to(rewards.dtype)
    else:
        _add_advantages(data, targets, rewards, keys, config, settings)
    targets["loss_mask"] = targets["response_mask"]  # verl counts a batch's tokens by this one
    return targets, metrics | {"ballast/masked_rollouts": int(masked_whole.sum())}


def loss_extras(
    data: dict[str, Tensor], spans: list[Spans], config: DictConfig, settings: Settings
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """What the plugins need beside the targets that verl's own step computes."""
    call_ids = _call_ids(spans, data["response_mask"])
    extras = {"call_ids": call_ids} if settings.runs("call_ratio") else {}
    if not (settings.tis.enable and "rollout_log_probs" in data):
        return extras, {}
    targets = {"call_ids": call_ids}
    found = _correct(_on_generated_tokens(data), targets, config.algorithm.rollout_correction, settings)
    if not verl_level(settings.tis):
        extras["rollout_is_weights"] = targets["rollout_is_weights"]
    return extras, found


def _on_generated_tokens(data: dict[str, Tensor]) -> dict[str, Tensor]:
    generated = data["response_mask"].bool()
    return data | {name: data[name].masked_fill(~generated, 0.0) for name in LOG_PROBS if name in data}


def _call_ids(spans: list[Spans], mask: Tensor) -> Tensor:
    calls = [[(start, end) for start, end, kind in row if kind == "call"] for row in spans]
    return call_ids_from_spans(calls, mask.shape[1])


def staleness_metrics(seen: list[SeenLogProbs], config: DictConfig, settings: Settings) -> dict[str, float]:
    """What the pass for old log-probs would have reported, from the update that took its place."""

    def padded(rows: Iterable[tuple[Tensor, ...]]) -> Tensor:
        return pad_sequence([row for each in rows for row in each], batch_first=True)

    mask = padded(tuple(torch.ones_like(row, dtype=torch.long) for row in each.old) for each in seen)
    data = {
        "old_log_probs": padded(each.old for each in seen),
        "rollout_log_probs": padded(each.rollout for each in seen),
        "response_mask": mask,
    }
    targets = {"call_ids": padded(each.call_ids for each in seen)}
    differences = calculate_debug_metrics(DataProto.from_dict({**data, "responses": mask}))
    return differences | _correct(data, targets, config.algorithm.rollout_correction, settings)


def _correct(
    data: dict[str, Tensor], targets: dict[str, Tensor], correction: DictConfig, settings: Settings
) -> dict[str, float]:
    tis, mask = settings.tis, data["response_mask"]
    real = mask.any(1)  # padding rows would dilute verl's per-sequence statistics
    is_whole = bool(real.all())
    level = verl_level(tis) if tis.enable else correction.rollout_is
    old, rollout = data["old_log_probs"], data["rollout_log_probs"]
    verl_weights, kept, metrics = compute_rollout_correction_and_rejection_mask(
        *(each if is_whole else each[real] for each in (old, rollout, mask)),
        rollout_is=level,
        rollout_is_threshold=tis.cap if tis.enable else correction.rollout_is_threshold,
        rollout_is_batch_normalize=not tis.enable and correction.rollout_is_batch_normalize,
        rollout_rs=correction.rollout_rs,
        rollout_rs_threshold=correction.rollout_rs_threshold,
    )
    targets["response_mask"] = kept.to(mask.dtype) if is_whole else mask.index_put((real,), kept.to(mask.dtype))
    if level:
        weights = verl_weights.batch["rollout_is_weights"]
        weights = weights if is_whole else torch.zeros_like(old).index_put((real,), weights)
    elif tis.enable:
        weights = truncated_weights(old, rollout, mask.bool(), tis, targets["call_ids"])
    if not tis.enable:  # any weights are the job's own
        targets |= {"rollout_is_weights": weights} if level else {}
        return dict(metrics)
    summary = weight_metrics(weights, mask.bool(), tis.cap)
    normalise = correction.rollout_is_batch_normalize and summary
    targets["rollout_is_weights"] = weights / summary["mean"] if normalise else weights
    return {**metrics, **prefixed("ballast/tis", summary)}


def _add_advantages(
    data: dict[str, Tensor],
    targets: dict[str, Tensor],
    rewards: Tensor,
    keys: list[str],
    config: DictConfig,
    settings: Settings,
) -> None:
    """A trajectory with no token left leaves its group's statistics, and a group with nothing to compare the loss."""
    algorithm, mask = config.algorithm, targets["response_mask"]
    last_row, sample_of_row = _samples(keys)
    groups = [keys[row].split("_")[0] for row in last_row]
    alive = torch.zeros(len(last_row)).index_add(0, sample_of_row, mask.sum(1).float()) > 0

    def totals(token_rewards: Tensor) -> Tensor:
        return token_rewards.sum(1)[last_row].masked_fill(~alive, torch.nan)

    def compare(token_rewards: Tensor) -> GroupAdvantages:
        return group_advantages(totals(token_rewards), groups, algorithm.norm_adv_by_std_in_grpo)

    outcome = compare(data["rm_scores"])
    trains = outcome.compared
    if settings.router.filters_by_route:
        trains = trains & (outcome.std >= settings.router.min_std * (1 - 100 * THRESHOLD_SLACK))
    mask = targets["response_mask"] = mask * trains[sample_of_row, None]
    if algorithm.adv_estimator == "grpo":
        odds = odds_of_failure(totals(data["rm_scores"]), groups, settings.scoring.success)
        advantages = compare(rewards).advantages * odds**settings.advantage.favour_hard
        targets["advantages"] = targets["returns"] = advantages[sample_of_row, None] * mask
    elif mask.any():
        batch = DataProto.from_dict({**data, "response_mask": mask, "token_level_rewards": rewards})
        uids = [key.split("_")[0] if row.any() else key for key, row in zip(keys, mask, strict=True)]
        batch.non_tensor_batch["uid"] = np.array(uids, dtype=object)
        group_size = config.actor_rollout_ref.rollout.n
        batch = compute_advantage(
            batch, algorithm.adv_estimator, algorithm.gamma, algorithm.lam, group_size, config=algorithm
        )
        targets["advantages"], targets["returns"] = batch.batch["advantages"], batch.batch["returns"]
    else:
        targets["advantages"] = targets["returns"] = torch.zeros_like(rewards)


def _samples(keys: list[str]) -> tuple[list[int], Tensor]:
    """An agent loop may return several rows for one sample: each sample's last row, and each row's sample."""
    parts = [key.rsplit("_", 1) for key in keys]
    last = {parts[row][0]: row for row in sorted(range(len(keys)), key=lambda row: int(parts[row][1]))}
    numbers = {sample: number for number, sample in enumerate(last)}
    return list(last.values()), torch.tensor([numbers[sample] for sample, _ in parts])
