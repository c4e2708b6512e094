"""One update of the actor, on the groups that the router kept."""

import torch
import transfer_queue as tq
from omegaconf import DictConfig
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.protocol import DataProto
from verl.utils.debug import marked_timer
from verl.utils.debug.metrics import calculate_debug_metrics
from verl.utils.metric import reduce_metrics

from ...episodes.splitting import TurnSplitter, sampled_turns
from ...monitors.masks import guard_masks
from ...routing.rollouts import Rollout, Spans
from ...settings import Settings
from ..local.backend import ROLLOUT_NAME
from ..verl_internals import Metrics, VerlStages
from .loss import SEEN
from .targets import LOG_PROBS, compute_targets, staleness_metrics


def update(
    trainer: VerlStages, batch: KVBatchMeta, rollouts: list[Rollout], settings: Settings, beta: float, metrics: Metrics
) -> KVBatchMeta:
    config, timing = trainer.config, trainer.timing_raw
    full_size = config.actor_rollout_ref.actor.ppo_mini_batch_size * _trained_per_group(config, settings)
    trainer.mini_batches = max(1, round(len(rollouts) / full_size))
    batch.extra_info["temperature"] = config.actor_rollout_ref.rollout.temperature
    batch = trainer.pad_and_balance(batch, metrics)
    if _needs_old_log_probs(trainer, rollouts, settings):
        with marked_timer("old_log_prob", timing):
            batch = trainer.add_old_log_probs(batch, metrics)
    if trainer.use_reference_policy:
        with marked_timer("ref", timing):
            batch = trainer.add_reference_log_probs(batch, metrics)
    if trainer.use_critic:
        with marked_timer("values", timing):
            batch = trainer.add_values(batch, metrics)
    with marked_timer("adv", timing):
        batch, live_rows = _store_targets(trainer, batch, rollouts, settings, beta, metrics)
    if live_rows and trainer.use_critic:
        with marked_timer("update_critic", timing):
            batch = trainer.update_critic(batch, metrics)
    if live_rows and config.trainer.critic_warmup <= trainer.global_steps:
        with marked_timer("update_actor", timing):
            filled = min(len(batch) / (trainer.mini_batches * full_size), 1.0)
            batch.extra_info["update_weight"] = filled if settings.router.shrink_short else 1.0
            metrics.update(_update_actor(trainer, batch, rollouts, live_rows, settings, beta))
    return batch


def _trained_per_group(config: DictConfig, settings: Settings) -> int:
    router, size = settings.router, config.actor_rollout_ref.rollout.n
    return min(size, router.trained_rollouts or size) if router.filters_by_route else size


def _needs_old_log_probs(trainer: VerlStages, rollouts: list[Rollout], settings: Settings) -> bool:
    """A batch's only update computes them anyway. That will do, unless something reads them before it."""
    config = trainer.config
    section, correction = config.actor_rollout_ref, config.algorithm.rollout_correction
    return bool(
        trainer.mini_batches * section.actor.ppo_epochs > 1
        # The update would have to add entropy, which on a GPU may not fit. verl overwrites trainer.device.
        or section.rollout.name != ROLLOUT_NAME
        or not settings.runs("call_ratio")  # verl's own loss expects them
        or (correction.rollout_is and not settings.tis.enable)
        or trainer.pads_in_full
        or any(rollout.episode.get("replayed") for rollout in rollouts)
        or config.algorithm.use_kl_in_reward
        or config.algorithm.adv_estimator != "grpo"
        or not section.rollout.calculate_log_probs
        or any((correction.bypass_mode, correction.rollout_rs, correction.rollout_is_batch_normalize))
        or any(rollout.episode.get("sampled") is None for rollout in rollouts)  # the mask guard goes by them then
    )


def read_for_targets(
    batch: KVBatchMeta, rollouts: list[Rollout], settings: Settings, splitter: TurnSplitter | None = None
) -> tuple[dict[str, torch.Tensor], list[Spans]]:
    """The batch's padded tensors, past the mask guard, and each row's spans. `splitter` finds those not recorded."""
    stored = tq.kv_batch_get(batch.keys, batch.partition_id, ["response_mask", "rm_scores", "values", *LOG_PROBS])
    records = {key: each for r in rollouts for key, each in zip(r.keys, [*r.earlier, r.episode], strict=True)}
    episodes = [records.get(key, {}) for key in batch.keys]
    data = dict(stored.to_padded_tensor().items())
    if settings.monitors.mask_guard and settings.runs("monitors"):
        guard_masks(data, [episode.get("sampled") for episode in episodes])
    if "rollout_log_probs" in data and any(replayed := [bool(each.get("replayed")) for each in episodes]):
        # No engine sampled these. An importance weight would silence just what the policy has forgotten.
        data["rollout_log_probs"][replayed] = data["old_log_probs"][replayed]
    if splitter and not any(episodes):
        return data, _found_spans(batch, splitter)
    return data, [episode.get("spans", ()) for episode in episodes]


def _found_spans(batch: KVBatchMeta, splitter: TurnSplitter) -> list[Spans]:
    names = ["prompts", "responses", "response_mask"]
    stored = tq.kv_batch_get(batch.keys, batch.partition_id, names)
    rows = zip(*([each.tolist() for each in stored[name].unbind()] for name in names), strict=True)
    return [
        [(at + call.start, at + call.end, "call") for at, turn in sampled_turns(splitter, *row) for call in turn.calls]
        for row in rows
    ]


def count_calls(spans: list[Spans]) -> dict[str, int]:
    return {"ballast/trained_calls": sum(kind == "call" for row in spans for *_, kind in row)}


def store_per_token(batch: KVBatchMeta, padded: dict[str, torch.Tensor]) -> KVBatchMeta:
    lengths = [tag["response_len"] for tag in batch.tags]
    within = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    nested = {name: torch.nested.nested_tensor_from_jagged(each[within], offsets) for name, each in padded.items()}
    return tq.kv_batch_put(batch.keys, batch.partition_id, TensorDict(nested, batch_size=len(batch)))


def _store_targets(
    trainer: VerlStages, batch: KVBatchMeta, rollouts: list[Rollout], settings: Settings, beta: float, metrics: Metrics
) -> tuple[KVBatchMeta, int]:
    data, spans = read_for_targets(batch, rollouts, settings, trainer.splitter)
    controller = getattr(trainer, "kl_ctrl_in_reward", None)
    best_only = _trained_per_group(trainer.config, settings) == 1
    targets, found = compute_targets(data, batch.keys, spans, trainer.config, settings, beta, controller, best_only)
    metrics.update(found, **count_calls(spans))
    if "rollout_log_probs" in data and any(each.episode.get("replayed") for each in rollouts):  # verl's saw zeros
        metrics.update(calculate_debug_metrics(DataProto.from_dict({**data, "responses": data["response_mask"]})))
    return store_per_token(batch, targets), int(targets["response_mask"].any(1).sum())


def _update_actor(
    trainer: VerlStages, batch: KVBatchMeta, rollouts: list[Rollout], live_rows: int, settings: Settings, beta: float
) -> Metrics:
    section = trainer.config.actor_rollout_ref
    actor = section.actor
    size = actor.ppo_mini_batch_size * section.rollout.n if trainer.pads_in_full else len(batch) // trainer.mini_batches
    batch.extra_info.update(
        calculate_entropy=actor.calculate_entropy
        or actor.entropy_coeff != 0
        or not _needs_old_log_probs(trainer, rollouts, settings),
        mini_batch_size=size,
        global_batch_size=live_rows * size / len(batch),  # padding and masked rows are no part of a mean
        epochs=actor.ppo_epochs,
        seed=actor.data_loader_seed,
        dataloader_kwargs={"shuffle": actor.shuffle},
        temperature=section.rollout.temperature,
        kl_beta=beta if actor.use_kl_loss else 0.0,
    )
    reported = trainer.actor_rollout_wg.update_actor(batch)["metrics"]
    seen, reduced = reported.pop(SEEN, None), reduce_metrics(reported)
    metrics = {f"actor/{name.removeprefix('actor/')}": value for name, value in reduced.items()}
    metrics["perf/mfu/actor"] = metrics.pop("actor/mfu")
    if seen:
        metrics |= staleness_metrics(seen, trainer.config, settings) | {"actor/entropy": reduced["entropy_loss"]}
    return metrics
