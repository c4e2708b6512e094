"""One training step. verl runs it, and calls Ballast for the layout, the reference, the advantages and the update."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
import transfer_queue as tq
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.utils.seqlen_balancing import log_seqlen_unbalance

from verl_plugins.episodes import TurnSplitter, sampled_turns
from verl_plugins.monitors.masks import guard_masks
from verl_plugins.routing import Group, TokenRow
from verl_plugins.routing.rollouts import Ranges, Segments
from verl_plugins.routing.selection import estimator_of
from verl_plugins.trainer.advantages import LOG_PROBS, Fields, after_advantages, before_advantages
from verl_plugins.trainer.buffers import Buffer
from verl_plugins.trainer.layout import Pass, Row, deal, padded_size
from verl_plugins.trainer.passes import CRITIC_UPDATE, OLD, REFERENCE, UPDATE, Options, plan_passes, size_options
from verl_plugins.trainer.queue import group_of, read_text, read_trained, rollout_of
from verl_plugins.trainer.reuse import RecentRows
from verl_plugins.trainer.rollout import DRAW_COLUMN, REPLAY_COLUMN, STAGE_COLUMN, TASK_COLUMN
from verl_plugins.trainer.state import RunState
from verl_plugins.trainer.verl_internals import Metrics, Stage, VerlStages

# verl's stage leaves these on the real rows, and a padding row needs each of them too.
WRITTEN_BY_VERL = ("response_mask", "advantages", "returns", "token_level_rewards", "rollout_is_weights")
# A worker would copy these for every mini-batch and micro-batch.
UNUSED_IN_UPDATES = {
    *("uid", "session_id", "index", "global_steps", "num_turns", "agent_name", "data_source", "raw_prompt"),
    *("reward_model", "extra_info", "extra_fields", "metrics", "tools_kwargs", "interaction_kwargs"),
    *(STAGE_COLUMN, DRAW_COLUMN, REPLAY_COLUMN, TASK_COLUMN),
}


class _NothingToTrain(Exception):
    """Ends verl's step early, since it cannot run on an empty batch."""


class Step:
    """What Ballast adds to one run of verl's step.

    verl samples a batch from the buffer, calls `lay_out`, computes the old log-probs, calls `add_reference` and
    `add_advantages`, and updates the policy with `options`.
    """

    def __init__(
        self, trainer: VerlStages, run: RunState, buffer: Buffer, recent: RecentRows, splitter: TurnSplitter | None
    ) -> None:
        """`splitter` finds the tool calls of an agent loop that records none."""
        self.options: Options = {UPDATE: {}}
        self.has_tokens = True
        self._trainer = trainer
        self._run = run
        self._buffer = buffer
        self._recent = recent
        self._splitter = splitter
        self._config = trainer.config
        self._settings = run.settings
        self._routes = run.settings.runs("router")
        self._padded: KVBatchMeta | None = None
        self._passes: dict[str, Pass] = {}
        self._sample_texts: list[Segments] = []
        self._metrics: Metrics = {}

    def run(self) -> Metrics:
        metrics: Metrics = {"training/global_step": self._trainer.global_steps}
        with suppress(_NothingToTrain):
            self._trainer.run_step(metrics, self)
        if self._sample_texts:
            with self._run.monitoring():
                trained = read_trained(self._sample_keys())
                self._run.logs.write_sample(self._trainer.global_steps, self._sample(), self._sample_texts, trained)
        return metrics | self._buffer.metrics | self._metrics

    def lay_out(self, batch: KVBatchMeta, metrics: Metrics, verls_stage: Stage) -> KVBatchMeta:
        """Deals the batch over mini-batches and ranks. One of verl's own choosing keeps verl's layout if it can."""
        sampled_rows = len(batch)
        batch = self._buffer.admit(batch)
        if not batch:
            raise _NothingToTrain
        if self._buffer.groups.training:
            with self._run.monitoring():  # now, since rejection sampling rewrites the mask that tells who spoke
                self._sample_texts = read_text(self._sample_keys(), self._trainer.tokenizer)
        batch = self._recent.join(batch, self._buffer.groups.trained_rollouts(), self._trainer.global_steps)
        if self._routes or len(batch) != sampled_rows or self._settings.runs("shared_prefix"):
            self._padded = self._deal(batch, metrics)
        else:
            self._padded = verls_stage(batch, metrics)
        return self._padded

    def add_reference(self, batch: KVBatchMeta, metrics: Metrics, verls_stage: Stage) -> KVBatchMeta:
        """The reference does not change, so a reused row gets back the log-probs of its first step."""
        restored = self._recent.restore_reference()
        if not restored:
            return verls_stage(batch, metrics)
        cut = self._passes.get(REFERENCE, self._passes[OLD])  # with LoRA, the actor's workers are the reference
        verls_stage(batch.select_keys(cut.without(batch.keys, restored)), metrics)
        return batch

    def add_advantages(self, batch: KVBatchMeta, metrics: Metrics, verls_stage: Stage) -> KVBatchMeta:
        """Runs verl's stage on the real rows alone, so that padding is in none of its statistics."""
        real = _without_padding(batch)
        rows, replayed, weights = self._records(real.keys)
        data = _read(real, ("response_mask", *LOG_PROBS))
        if self._settings.monitors.mask_guard and self._settings.runs("monitors"):
            guard_masks(data, [row.sampled for row in rows])
        self._recent.note_log_probs(real.keys, data["old_log_probs"], data.get("ref_log_prob"))
        drift = self._recent.drift(real.keys, data["old_log_probs"], data["response_mask"])
        importance = self._recent.weights(real.keys, drift)
        weights = [weight * factor for weight, factor in zip(weights, importance, strict=True)]
        self._metrics |= self._recent.metrics(real.keys, importance)
        added, found = before_advantages(data, self._calls(real, rows), replayed, drift, self._config, self._settings)
        self._metrics |= found
        fixed_log_probs = {name: added[name] for name in LOG_PROBS if name in added}
        if fixed_log_probs:
            _store(real, fixed_log_probs)

        verls_stage(real, metrics)

        data = _read(real, (*WRITTEN_BY_VERL, "rm_scores", "values"))
        fields = {name: data[name] for name in WRITTEN_BY_VERL if name in data} | added
        if self._routes:
            weighted, found = after_advantages(data, real.keys, weights, self._config)
            fields |= weighted
            self._metrics |= found
            self.has_tokens = bool(fields["response_mask"].any())
        self._set_update_options(live_rows=int(fields["response_mask"].any(1).sum()), size=len(batch))
        batch = _store(batch, fields)
        batch.fields = [name for name in batch.fields if name not in UNUSED_IN_UPDATES]
        return batch

    def finish(self, metrics: Metrics, epoch: int) -> None:
        """Adds verl's figures to the metrics, which need the whole step's timings, and frees the batch."""
        if self._padded:
            self._trainer.add_verl_metrics(_without_padding(self._padded), metrics, epoch)
            metrics |= self._buffer.metrics  # its scores cover untrained rollouts too
            tq.kv_clear(self._padded.keys, self._padded.partition_id)

    def _deal(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        rows = []
        for key, tag in zip(batch.keys, batch.tags, strict=True):
            rows.append(Row(group_of(key), tag["seq_len"], tag["prompt_len"]))
        self._passes = plan_passes(self._config, self._trainer.ranks, self._full_groups(len(rows)), len(rows))
        update = self._passes[UPDATE]
        size = padded_size(len(rows), update, list(self._passes.values()))
        self.options = size_options(self._passes, size)
        mini_batches = math.lcm(*(cut.mini_batches for cut in self._passes.values()))
        order = deal(rows, size, update.ranks, mini_batches, self._settings.runs("shared_prefix"))

        lengths = [row.length for row in rows] + [0] * (size - len(rows))
        share = size // update.ranks
        by_rank = [order[start : start + share] for start in range(0, size, share)]
        metrics |= log_seqlen_unbalance(lengths, by_rank, "global_seqlen")
        batch = upsample_batch_to_divisible_size(batch, size, self._trainer.tokenizer.eos_token_id)
        batch.reorder(order)
        return batch

    def _full_groups(self, rows: int) -> float:
        """Returns the batch's size in full groups, which is what `ppo_mini_batch_size` counts."""
        group_size = self._config.actor_rollout_ref.rollout.n
        if not self._routes:  # as many updates as verl would make of these rows
            mini_batch = self._config.actor_rollout_ref.actor.ppo_mini_batch_size
            return math.ceil(rows / (group_size * mini_batch)) * mini_batch
        if estimator_of(self._settings.router):
            group_size = self._settings.router.trained_rollouts
        reused = {rollout_of(key) for key in self._recent.reused}
        return (len(self._buffer.groups.trained_rollouts()) + len(reused)) / group_size

    def _set_update_options(self, live_rows: int, size: int) -> None:
        actor = self._config.actor_rollout_ref.actor
        self.options[UPDATE]["kl_beta"] = self._run.beta.beta if actor.use_kl_loss else 0.0
        for method in self._passes.keys() & {UPDATE, CRITIC_UPDATE}:
            # Padding and masked rows are no part of a mean over sequences.
            self.options[method]["global_batch_size"] = max(live_rows, 1) / self._passes[method].mini_batches
        if self._routes and self._settings.router.shrink_short:
            full = self._passes[UPDATE].mini_batches * actor.ppo_mini_batch_size
            self.options[UPDATE]["update_weight"] = min(self._full_groups(size) / full, 1.0)

    def _records(self, keys: Sequence[str]) -> tuple[list[TokenRow], list[bool], list[float]]:
        """Returns each row's record, whether it is replayed, and its weight."""
        known = {key: (row.record, row.replayed, row.weight) for key, row in self._recent.reused.items()}
        for rollout in self._buffer.groups.trained_rollouts():
            for row in rollout.rows:
                known[row.key] = (row, rollout.replayed, rollout.weight)
        records = [known.get(key, (TokenRow(key), False, 1.0)) for key in keys]
        rows, replayed, weights = zip(*records, strict=True)
        return list(rows), list(replayed), list(weights)

    def _calls(self, batch: KVBatchMeta, rows: list[TokenRow]) -> list[Ranges]:
        """Returns where each row's tool calls are: as Ballast's agent loop recorded, or else as its tokens show."""
        is_recorded = any(row.sampled is not None for row in rows)
        if is_recorded or not self._splitter:
            return [row.calls for row in rows]
        data = tq.kv_batch_get(batch.keys, batch.partition_id, ["prompts", "responses", "response_mask"])
        calls = []
        for prompt, response, mask in zip(
            data["prompts"].unbind(), data["responses"].unbind(), data["response_mask"].unbind(), strict=True
        ):
            ranges = []
            for start, turn in sampled_turns(self._splitter, prompt.tolist(), response.tolist(), mask.tolist()):
                ranges += [(start + call.start, start + call.end) for call in turn.calls]
            calls.append(ranges)
        return calls

    def _sample(self) -> Group:
        """Returns the group that this step logs in full."""
        groups = self._buffer.groups.training
        return groups[self._trainer.global_steps % len(groups)]

    def _sample_keys(self) -> list[str]:
        return [rollout.keys[-1] for rollout in self._sample().trained]


def _without_padding(batch: KVBatchMeta) -> KVBatchMeta:
    tagged = zip(batch.keys, batch.tags, strict=True)
    return batch.select_keys([key for key, tag in tagged if not tag.get("is_padding")])


def _read(batch: KVBatchMeta, names: Sequence[str]) -> Fields:
    """Returns those of the fields that the batch has, padded."""
    return dict(tq.kv_batch_get(batch.keys, batch.partition_id, list(names)).to_padded_tensor().items())


def _store(batch: KVBatchMeta, fields: Fields) -> KVBatchMeta:
    """Writes fields that have a row for each real row of the batch. Its padding gets zeros."""
    lengths = torch.tensor([tag["response_len"] for tag in batch.tags])
    is_real = torch.tensor([not tag.get("is_padding") for tag in batch.tags])
    within = torch.arange(int(lengths.max())) < lengths[:, None]
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    nested = {}
    for name, padded in fields.items():
        if not is_real.all():
            padded = padded.new_zeros(within.shape).index_put((is_real,), padded)
        nested[name] = torch.nested.nested_tensor_from_jagged(padded[within], offsets)
    return tq.kv_batch_put(batch.keys, batch.partition_id, TensorDict(nested, batch_size=len(batch)))
