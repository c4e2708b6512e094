"""Ballast's objective in the shape that verl's actor workers call."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from omegaconf import DictConfig
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.core_algos import kl_penalty
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.metric import AggregationType, Metric
from verl.workers.config import ActorConfig
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import no_padding_2_padding

from ...objective.importance import truncated_weights
from ...objective.loss import Averaging, LossInputs, actor_loss
from ...objective.policy import Ratio
from ...settings import Settings, TisSettings

SEEN = "seen_log_probs"


@dataclass(frozen=True)
class SeenLogProbs:
    """A micro-batch's trained tokens, a tensor for each row. It travels back to the driver among the metrics."""

    old: tuple[Tensor, ...]
    rollout: tuple[Tensor, ...]
    call_ids: tuple[Tensor, ...]


@dataclass(frozen=True)
class WorkerLoss:
    """Sent to the workers once. Beta changes every step, so it travels with each batch instead."""

    ratio: Ratio
    averaging_mode: str
    fixed_length: float
    entropy_bonus: float
    tis: TisSettings = field(default_factory=TisSettings)

    @classmethod
    def from_config(cls, config: DictConfig, settings: Settings) -> "WorkerLoss":
        actor = config.actor_rollout_ref.actor
        low, high = (
            actor.clip_ratio if clip is None else clip for clip in (actor.clip_ratio_low, actor.clip_ratio_high)
        )
        ratio = Ratio.from_settings(settings.ratio, (low, high), actor.clip_ratio_c)
        fixed_length = actor.loss_scale_factor or config.data.max_response_length
        return cls(ratio, actor.loss_agg_mode, fixed_length, actor.entropy_coeff, settings.tis)

    def __call__(
        self, model_output: dict[str, Tensor], data: TensorDict, dp_group: object = None
    ) -> tuple[Tensor, dict[str, object]]:
        def padded(name: str) -> Any:
            if name not in data:
                return None
            return torch.nested.to_padded_tensor(data[name], 0) if data[name].is_nested else data[name]

        entropy = model_output.get("entropy")
        log_probs, mask = no_padding_2_padding(model_output["log_probs"], data), padded("response_mask").bool()
        old, weights, call_ids = padded("old_log_probs"), padded("rollout_is_weights"), padded("call_ids")
        seen = {}
        if old is None:  # the batch's only update, so these are still the old weights
            old, rollout = log_probs.detach(), padded("rollout_log_probs")
            weights = truncated_weights(old, rollout, mask, self.tis, call_ids) if self.tis.enable else None
            lengths = mask.sum(1).tolist()
            seen[SEEN] = SeenLogProbs(*(each[mask].cpu().split(lengths) for each in (old, rollout, call_ids)))
        inputs = LossInputs(
            log_probs=log_probs,
            old_log_probs=old,
            advantages=padded("advantages"),
            mask=mask,
            call_ids=call_ids,
            importance_weights=weights,
            reference_log_probs=padded("ref_log_prob"),
            entropy=None if entropy is None else no_padding_2_padding(entropy, data),
        )
        average = Averaging(
            data["batch_num_tokens"], data["global_batch_size"], data["dp_size"], self.averaging_mode, self.fixed_length
        )
        loss, shares = actor_loss(inputs, self.ratio, average, data["kl_beta"], self.entropy_bonus)
        weight = data["update_weight"] if "update_weight" in data else 1.0  # noqa: SIM401
        return loss * weight, {name: Metric(AggregationType.SUM, share) for name, share in shares.items()} | seen


@dataclass(frozen=True)
class StockLoss:
    """verl's own loss, whatever its `loss_mode`, with the KL coefficient that travels with the batch."""

    actor: ActorConfig  # verl's ActorConfig

    def __call__(
        self, model_output: dict[str, Tensor], data: TensorDict, dp_group: object = None
    ) -> tuple[Tensor, dict[str, object]]:
        actor = copy.copy(self.actor)
        vars(actor)["kl_loss_coef"] = data["kl_beta"]  # verl freezes its configs
        loss, metrics = ppo_loss(actor, model_output, data, dp_group)
        if "ref_log_prob" in data:  # verl's own figure follows the job's estimator and averaging
            padded = data.select("response_mask", "ref_log_prob").to_padded_tensor()
            log_probs = no_padding_2_padding(model_output["log_probs"].detach(), data)
            total = kl_penalty(log_probs, padded["ref_log_prob"], "k3")[padded["response_mask"].bool()].sum()
            share = total * data["dp_size"] / max(data["batch_num_tokens"], 1)
            metrics["kl_per_token"] = Metric(AggregationType.SUM, share)
        return loss * (data["update_weight"] if "update_weight" in data else 1.0), metrics  # noqa: SIM401


def choose_loss(config: DictConfig, settings: Settings) -> Callable[..., tuple[Tensor, dict[str, object]]] | None:
    """None leaves the workers the loss that they have."""
    if settings.runs("call_ratio"):
        return WorkerLoss.from_config(config, settings)
    if settings.runs("adaptive_kl") or settings.runs("router"):
        return StockLoss(omega_conf_to_dataclass(config.actor_rollout_ref.actor))
    return None
