"""The log-probs of chosen tokens, with logits only where a token is scored."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .attention import Opaque
from .tree import PrefixTree, shared_length
from .trunk import Trunk

Rows = Sequence[list[int]]
CHUNK_LOGITS = 1 << 22  # turned to float32 at a time, and again in the backward pass


class ScoredRows:
    """Packed rows of tokens, as one pass of a model. A row's mask covers its last tokens, and marks those to score.

    Results are laid out as verl's are: the entry at a token is about the next one. Those not asked for are 0.
    """

    def __init__(self, rows: Rows, masks: Rows, device: torch.device | str, trunk: Trunk | None = None) -> None:
        asked, known = _asked(rows, masks), len(trunk.tokens) if trunk else 0
        needed = _needed(rows, asked)
        if not any(needed):  # a model cannot run on nothing, and every rank must run it
            needed[0] = [*(trunk.tokens if trunk else ()), 0]
        tokens, starts = [token for row in needed for token in row], _offsets(needed)
        tree = PrefixTree.of(tokens, starts, device, known)
        self._layout, self._size = trunk.beneath(tree) if trunk else tree, sum(map(len, rows))

        def packed(offsets: Sequence[int]) -> Tensor:
            return torch.from_numpy(np.concatenate(list(map(np.add, asked, offsets)))).to(device)

        self._places = packed(_offsets(rows))
        self._nodes, self._logits_of = tree.node_of[packed(starts)].unique(return_inverse=True)
        self._targets = torch.tensor([token for row in rows for token in row], device=device)[self._places + 1]
        positions = [place for row in needed for place in range(len(row))]
        self._ids, self._positions = torch.tensor([[tokens], [positions]], device=device)[..., tree.token_of]

    def model_inputs(self) -> dict[str, Any]:
        inputs = {"input_ids": self._ids, "position_ids": self._positions}
        return inputs | {"tree": Opaque(self._layout), "logits_to_keep": self._nodes}

    def outputs(self, logits: Tensor, temperature: float = 1.0, entropy: bool = False) -> dict[str, Tensor]:
        size = max(CHUNK_LOGITS // logits.shape[-1], 1)
        places, parts = [], []
        for number, chunk in enumerate(logits.squeeze(0).split(size)):
            own = self._logits_of // size == number
            rows, targets = self._logits_of[own] % size, self._targets[own]
            places.append(self._places[own])
            parts.append(checkpoint(_scores, chunk, rows, targets, temperature, entropy, use_reentrant=False))
        found = torch.cat(parts, 1)
        values = found.new_zeros(len(found), self._size).index_copy(1, torch.cat(places), found)
        return dict(zip(("log_probs", "entropy"), values, strict=False))

    def values(self, per_node: Tensor) -> Tensor:
        """For a value head, which gives a number at every node."""
        found = per_node.flatten()[self._nodes][self._logits_of].float()
        return found.new_zeros(self._size).index_copy(0, self._places, found)


def common_start(rows: Rows, masks: Rows) -> list[int]:
    """What every scored row begins with, up to the first token whose logits are needed."""
    asked = _asked(rows, masks)
    scored = [row[: places[0]] for row, places in zip(rows, asked, strict=True) if len(places)] or [[]]
    return min(scored)[: shared_length(min(scored), max(scored))]


def split_by_distinct_tokens(rows: Rows, masks: Rows, most: int, known: int = 0, at_least: int = 1) -> list[list[int]]:
    """Row numbers for each micro-batch, of at most `most` distinct tokens after the `known` first ones.

    Rows that begin alike stay together, and a row alone may be longer.
    """
    rows = [row[known:] for row in _needed(rows, _asked(rows, masks))]
    order = sorted(range(len(rows)), key=rows.__getitem__)
    shared = [0, *(shared_length(rows[before], rows[row]) for before, row in itertools.pairwise(order))]
    parts, start = [], 0
    while start < len(order):
        sizes = itertools.accumulate(
            len(rows[row]) - each for row, each in zip(order[start:], shared[start:], strict=True)
        )
        fit = max(sum(size + shared[start] <= most for size in sizes), 1)
        if start + fit < len(order):  # cut where the least is computed twice, and leave no part under half full
            fit = min(range(fit, (fit - 1) // 2, -1), key=shared[start:].__getitem__)
        parts.append(order[start : (start := start + fit)])
    while len(parts) < min(at_least, len(rows)):
        parts.append([max(parts, key=len).pop()])
    return parts


def distinct_tokens(rows: Rows, masks: Rows) -> int:
    ordered = sorted(_needed(rows, _asked(rows, masks)))
    return sum(map(len, ordered)) - sum(itertools.starmap(shared_length, itertools.pairwise(ordered)))


def _asked(rows: Rows, masks: Rows) -> list[np.ndarray]:
    """For each row, the places of the tokens that come just before a scored one."""
    asked = [np.flatnonzero(mask) + len(row) - len(mask) - 1 for row, mask in zip(rows, masks, strict=True)]
    return [places[places >= 0] for places in asked]


def _needed(rows: Rows, asked: list[np.ndarray]) -> list[list[int]]:
    return [row[: places.max(initial=-1) + 1] for row, places in zip(rows, asked, strict=True)]


def _offsets(rows: Rows) -> list[int]:
    return [0, *itertools.accumulate(map(len, rows))]


def _scores(logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
    log_probs = (logits if temperature == 1 else logits.float() / temperature).log_softmax(-1, dtype=torch.float32)
    found = [log_probs.flatten().index_select(0, rows * logits.shape[1] + targets)]
    if entropy:
        found.append(-(log_probs.exp() * log_probs).sum(-1).index_select(0, rows))
    return torch.stack(found)
