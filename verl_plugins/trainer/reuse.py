"""Trains on a group again in the next steps, weighted for how far the policy has moved since it was sampled."""

import math
import pickle
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from torch import Tensor
from transfer_queue import KVBatchMeta
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from verl_plugins.errors import BadInput
from verl_plugins.routing import Rollout, TokenRow
from verl_plugins.trainer.queue import TRAIN, group_of, rollout_of

FILE = Path("ballast", "recent_rows.pt")  # in a checkpoint
VERSION = 1
# What verl reads of a row after it has been scored. A job has only some of them.
COLUMNS = (
    *("prompts", "responses", "input_ids", "position_ids", "attention_mask", "response_mask", "loss_mask"),
    *("rm_scores", "rollout_log_probs", "routed_experts", "multi_modal_inputs", "num_turns"),
)


@dataclass
class KeptRow:
    """A row as it was before its first update, since verl's stages write to the one in the queue."""

    record: TokenRow
    replayed: bool
    weight: float  # the router's
    step: int  # in which it first trained
    tag: dict[str, Any]
    columns: dict[str, Any]
    first_log_probs: Tensor | None = None  # the trainer's, in that step
    reference_log_probs: Tensor | None = None


class RecentRows:
    """The rows that trained in the last `steps` steps. With 0, it keeps none."""

    def __init__(self, steps: int, max_weight: float, scoring: str = "") -> None:
        """`scoring` stands for the tasks and their rewards. Rows that were saved under another are not loaded."""
        self._steps = steps
        self._scoring = scoring
        self._max_weight = max_weight
        self._kept: dict[str, KeptRow] = {}
        self.reused: dict[str, KeptRow] = {}  # those that joined this step's batch, by key

    def join(self, batch: KVBatchMeta, rollouts: Sequence[Rollout], step: int) -> KVBatchMeta:
        """Keeps the batch of these fresh rollouts, and returns it with the rows of earlier steps mixed in."""
        if not self._steps:
            return batch
        fresh = _read_rows(batch, rollouts, step)
        columns = fresh[batch.keys[0]].columns.keys()  # a run may resume with settings that add or drop one
        recent = {key: row for key, row in self._kept.items() if step - row.step <= self._steps}
        self.reused = {key: row for key, row in recent.items() if row.columns.keys() == columns}
        self._kept = self.reused | fresh
        if not self.reused:
            return batch
        keys = list(self.reused)
        tags = [dict(row.tag) for row in self.reused.values()]
        cells = [row.columns | {"uid": group_of(key), "extra_fields": {}} for key, row in self.reused.items()]
        tq.kv_batch_put(keys, TRAIN, list_of_dict_to_tensordict(cells), tags)
        joined = KVBatchMeta(
            keys=batch.keys + keys, tags=batch.tags + tags, partition_id=TRAIN, extra_info=batch.extra_info
        )
        _shuffle_groups(joined, seed=step)  # so that each mini-batch has fresh and reused ones
        return joined

    def note_log_probs(self, keys: Sequence[str], own: Tensor, reference: Tensor | None = None) -> None:
        """Keeps those of the rows that train for the first time."""
        for place, key in enumerate(keys):
            row = self._kept.get(key)
            if row and key not in self.reused:
                length = row.tag["response_len"]
                row.first_log_probs = own[place, :length].clone()
                if reference is not None:
                    row.reference_log_probs = reference[place, :length].clone()

    def restore_reference(self) -> set[str]:
        """Puts the reference's log-probs of reused rows back in the queue, and returns those rows' keys."""
        kept = {key: row.reference_log_probs for key, row in self.reused.items() if row.reference_log_probs is not None}
        if kept:
            column = torch.nested.as_nested_tensor(list(kept.values()), layout=torch.jagged)
            tq.kv_batch_put(list(kept), TRAIN, TensorDict({"ref_log_prob": column}, batch_size=len(kept)))
        return set(kept)

    def drift(self, keys: Sequence[str], log_probs: Tensor, mask: Tensor) -> Tensor:
        """Returns how far each token's log-prob has risen since its row first trained."""
        drift = torch.zeros_like(log_probs)
        for place, key in enumerate(keys):
            row = self._kept.get(key)
            if row and row.first_log_probs is not None:
                length = len(row.first_log_probs)
                drift[place, :length] = log_probs[place, :length] - row.first_log_probs
        return drift.masked_fill(~mask.bool(), 0.0)

    def weights(self, keys: Sequence[str], drift: Tensor) -> list[float]:
        """Returns, for each row, how much likelier its whole rollout has become, up to a cap.

        A weight for each token would keep pushing at the rest of a failure that the policy no longer starts.
        """
        totals: defaultdict[str, float] = defaultdict(float)
        for key, total in zip(keys, drift.sum(1).tolist(), strict=True):
            totals[rollout_of(key)] += total
        cap = math.log(self._max_weight)
        return [math.exp(min(totals[rollout_of(key)], cap)) for key in keys]

    def metrics(self, keys: Sequence[str], weights: Sequence[float]) -> dict[str, float]:
        if not self.reused:
            return {}
        weight_of = dict(zip(keys, weights, strict=True))
        return {
            "ballast/reused_groups": len(set(map(group_of, self.reused))),
            "ballast/reused_tokens": sum(row.tag["seq_len"] for row in self.reused.values()),
            "ballast/reused_weight": sum(weight_of[key] for key in self.reused) / len(self.reused),
        }

    def save(self, checkpoint: Path, step: int) -> None:
        """Saves the rows that will train again, so that a resumed run takes the same course."""
        rows = [row for row in self._kept.values() if step - row.step < self._steps]
        if rows:
            plain_rows = [vars(row) | {"record": asdict(row.record)} for row in rows]
            torch.save({"version": VERSION, "scoring": self._scoring, "rows": plain_rows}, checkpoint / FILE)

    def load(self, checkpoint: Path) -> None:
        path = checkpoint / FILE
        if not path.exists():
            return
        try:
            saved = torch.load(path, weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            raise BadInput(f"{path} is damaged: delete it to resume without the last steps' rollouts") from None
        if saved["scoring"] != self._scoring:
            return
        for row in saved["rows"]:
            record = TokenRow(**row["record"])
            self._kept[record.key] = KeptRow(**row | {"record": record})


def _shuffle_groups(batch: KVBatchMeta, seed: int) -> None:
    groups = list(dict.fromkeys(map(group_of, batch.keys)))
    random.Random(seed).shuffle(groups)
    rank = {group: place for place, group in enumerate(groups)}
    batch.reorder(sorted(range(len(batch)), key=lambda place: rank[group_of(batch.keys[place])]))


def _read_rows(batch: KVBatchMeta, rollouts: Sequence[Rollout], step: int) -> dict[str, KeptRow]:
    data = tq.kv_batch_get(batch.keys, TRAIN, list(COLUMNS))
    columns = {name: column.unbind() if torch.is_tensor(column) else column.tolist() for name, column in data.items()}
    places = {key: place for place, key in enumerate(batch.keys)}
    rows = {}
    for rollout in rollouts:
        for record in rollout.rows:
            place = places[record.key]
            cells = {name: column[place] for name, column in columns.items()}
            rows[record.key] = KeptRow(record, rollout.replayed, rollout.weight, step, dict(batch.tags[place]), cells)
    return rows
