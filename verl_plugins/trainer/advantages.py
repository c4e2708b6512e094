"""What Ballast adds before and after verl computes advantages. Tensors are padded, [rows, response tokens]."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor
from verl.protocol import DataProto
from verl.trainer.ppo.core_algos import register_adv_est
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils.debug.metrics import calculate_debug_metrics

from verl_plugins.objective import call_ids_from_spans, truncated_weights, weight_metrics
from verl_plugins.routing import Group
from verl_plugins.routing.rollouts import Ranges
from verl_plugins.routing.selection import ESTIMATORS
from verl_plugins.run.metrics import prefixed
from verl_plugins.settings import Settings
from verl_plugins.trainer.launch.plugins import verl_level
from verl_plugins.trainer.queue import group_of, rollout_of
from verl_plugins.trainer.verl_internals import Metrics

LOG_PROBS = ("old_log_probs", "rollout_log_probs", "ref_log_prob")
Fields = dict[str, Tensor]


def unit_advantages(token_level_rewards: Tensor, response_mask: Tensor, **_: object) -> tuple[Tensor, Tensor]:
    """verl's half of an estimator that trains on part of a group. The router's weights supply sign and size."""
    advantages = response_mask.to(token_level_rewards.dtype)
    return advantages, advantages


for estimator in ESTIMATORS:
    register_adv_est(estimator)(unit_advantages)


def before_advantages(
    data: Fields,
    calls: Sequence[Ranges],
    replayed: Sequence[bool],
    drift: Tensor,
    config: DictConfig,
    settings: Settings,
) -> tuple[Fields, Metrics]:
    """Returns the fields to add or replace: usable log-probs, call ids, and importance weights that verl lacks."""
    generated = data["response_mask"].bool()
    fields: Fields = {}
    metrics: Metrics = {}
    for name in LOG_PROBS:
        if name in data and not data[name].isfinite().all():  # verl multiplies by the mask, which keeps a NaN
            fields[name] = data[name].masked_fill(~generated, 0.0)
    data = data | fields

    if (any(replayed) or drift.any()) and "rollout_log_probs" in data:
        # A reused row's weight answers for its drift, so what is left to correct is the engine's own mismatch.
        of_engine = data["rollout_log_probs"] + drift
        # No engine sampled a replayed row. An importance weight would silence just what the policy has forgotten.
        is_replayed = torch.tensor(replayed)[:, None]
        fields["rollout_log_probs"] = torch.where(is_replayed, data["old_log_probs"], of_engine)
        data = data | fields
        metrics |= calculate_debug_metrics(DataProto.from_dict({**data, "responses": data["response_mask"]}))

    call_ids = call_ids_from_spans(calls, generated.shape[1])
    metrics["ballast/trained_calls"] = sum(map(len, calls))
    if settings.runs("call_ratio"):
        fields["call_ids"] = call_ids

    if settings.tis.enable and "rollout_log_probs" in data:
        weights = truncated_weights(data["old_log_probs"], data["rollout_log_probs"], generated, settings.tis, call_ids)
        summary = weight_metrics(weights, generated, settings.tis.cap)
        metrics |= prefixed("ballast/tis", summary)
        if summary and config.algorithm.rollout_correction.rollout_is_batch_normalize:
            weights = weights / summary["mean"]
        if not verl_level(settings.tis):
            fields["rollout_is_weights"] = weights
    return fields, metrics


def after_advantages(
    data: Fields, keys: Sequence[str], weights: Sequence[float], config: DictConfig
) -> tuple[Fields, Metrics]:
    """Takes rollouts that rejection sampling masked whole out of their groups, and applies the router's weights.

    `data` is as verl's stage left it. `keys` and `weights` have an entry for each row.
    """
    algorithm = config.algorithm
    mask = data["response_mask"]
    advantages = data["advantages"]
    returns = data["returns"]
    rollouts = [rollout_of(key) for key in keys]  # an agent loop may return several rows for one
    groups = [group_of(key) for key in keys]
    alive = {rollout for rollout, has_tokens in zip(rollouts, mask.any(1).tolist(), strict=True) if has_tokens}
    masked = set(rollouts) - alive

    if algorithm.adv_estimator not in ESTIMATORS:
        flat = _flat_groups(rollouts, data["rm_scores"].sum(1).tolist(), alive)
        if masked and alive:
            # A masked rollout gets a group to itself. What it leaves behind may have nothing to compare.
            uids = [rollout if rollout in masked else group_of(rollout) for rollout in rollouts]
            advantages, returns = _verls_advantages(data, keys, uids, config)
            left_flat = flat & {group_of(rollout) for rollout in masked}
            mask = mask * torch.tensor([group not in left_flat for group in groups])[:, None]
        if algorithm.adv_estimator == "grpo" and not algorithm.use_kl_in_reward:
            # verl would scale float32's rounding of equal rewards up to an advantage.
            weights = [0.0 if group in flat else weight for group, weight in zip(groups, weights, strict=True)]

    advantages = advantages * torch.tensor(weights, dtype=advantages.dtype)[:, None] * mask
    fields = {"advantages": advantages, "returns": returns, "response_mask": mask}
    fields["loss_mask"] = mask  # verl counts a batch's tokens by this one
    return fields, {"ballast/masked_rollouts": len(masked)}


def _flat_groups(rollouts: Sequence[str], rewards: Sequence[float], alive: set[str]) -> set[str]:
    """Returns the groups whose living rollouts all have the same reward."""
    reward_of = dict(zip(rollouts, rewards, strict=True))
    by_group = defaultdict(list)
    for rollout, reward in reward_of.items():
        if rollout in alive:
            by_group[group_of(rollout)].append(reward)
    return {name for name, own in by_group.items() if not any(Group(own).advantages())}


def _verls_advantages(data: Fields, keys: Sequence[str], uids: list[str], config: DictConfig) -> tuple[Tensor, Tensor]:
    algorithm = config.algorithm
    batch = DataProto.from_dict({"token_level_rewards": data["rm_scores"], **data})
    batch.non_tensor_batch["uid"] = np.array(uids, dtype=object)
    batch = compute_advantage_for_multi_trajectories(
        batch,
        list(keys),
        algorithm.adv_estimator,
        algorithm.gamma,
        algorithm.lam,
        config.actor_rollout_ref.rollout.n,
        algorithm.norm_adv_by_std_in_grpo,
        algorithm,
    )
    return batch.batch["advantages"], batch.batch["returns"]
