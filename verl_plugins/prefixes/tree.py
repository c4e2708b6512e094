"""Sequences as a tree of their prefixes, so that a model computes once what they have in common."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .attention import Layer

BLOCK = 256  # nodes that attend together: their scores should stay in the processor's cache
MAX_KEPT_KEYS = 4096  # past this, attention weights are too large to keep for the backward pass


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))


@dataclass(frozen=True)
class _Block:
    keys: Tensor  # the nodes that any of its own can see
    hidden: Tensor  # [own nodes, last keys]: all of them see the keys before those
    depths: Tensor  # of the keys
    _biases: dict[tuple[int | None, torch.dtype], Tensor] = field(default_factory=dict)

    def bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """Added to the scores. Given booleans, torch would make and keep one of these for every layer."""
        if (window, dtype) not in self._biases:
            hidden = self.hidden_within(window, every_key=True)
            self._biases[window, dtype] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._biases[window, dtype]

    def hidden_within(self, window: int | None, every_key: bool) -> Tensor:
        if not (window or every_key):
            return self.hidden
        hidden = torch.nn.functional.pad(self.hidden, (len(self.keys) - self.hidden.shape[1], 0))
        return hidden | (self.depths[-len(hidden) :, None] - self.depths >= window) if window else hidden


@dataclass(frozen=True)
class PrefixTree:
    """A node is a distinct prefix. Nodes are numbered depth first, and tokens through the packed sequences."""

    token_of: Tensor  # for each node, a token that ends its prefix
    node_of: Tensor  # for each token
    blocks: list[_Block]

    @classmethod
    def of(cls, tokens: list[int], offsets: list[int], device: torch.device | str = "cpu", known: int = 0) -> Self:
        """The first `known` tokens of every sequence are alike, and get no queries: they only have keys."""
        rows = sorted((tokens[start:end], start) for start, end in itertools.pairwise(offsets))
        node_of, token_of, depths, ends = (np.zeros(len(tokens), np.int64) for _ in range(4))
        previous: list[int] = []
        path, count = node_of[:0], 0
        for row, start in rows:  # sorted, so no earlier row shares more with this one than the last did
            shared = shared_length(previous, row)
            own = np.arange(count, count := count + len(row) - shared)
            depths[own] = np.arange(shared, len(row))
            token_of[own] = start + depths[own]
            node_of[start : start + len(row)] = path = np.concatenate([path[:shared], own])
            ends[path], previous = count, row  # a node's descendants are the nodes from it up to its end

        def moved(numbers: np.ndarray) -> Tensor:
            return torch.from_numpy(numbers).to(device)

        def block(start: int) -> _Block:
            # Depth first, an earlier node that any of these can see is an ancestor of the first.
            own = np.arange(start, min(start + BLOCK, count))
            keys = np.concatenate([np.flatnonzero(ends[:start] > start), own])
            partly_seen = keys[(keys >= start) | (ends[keys] <= own[-1])]
            hidden = (partly_seen > own[:, None]) | (ends[partly_seen] <= own[:, None])
            return _Block(moved(keys), moved(hidden), moved(depths[keys]))

        blocks = [block(start) for start in range(known, count, BLOCK)]
        return cls(moved(token_of[known:count]), moved(node_of - known), blocks)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """A node sees itself and its ancestors."""
        seen, sizes = torch.cat([block.keys for block in self.blocks]), [len(block.keys) for block in self.blocks]
        # Whole tokens are gathered, because that is one copy each.
        keys, values = (each.transpose(0, 1).index_select(0, seen).split(sizes) for each in (key, value))
        parts = zip((query * layer.scale).split(BLOCK, 1), keys, values, self.blocks, strict=True)
        return torch.cat(
            [_attend(q, k.transpose(0, 1), v.transpose(0, 1), block, layer) for q, k, v, block in parts], 1
        )


def _attend(query: Tensor, key: Tensor, value: Tensor, block: _Block, layer: Layer) -> Tensor:
    # On a CPU, torch's fused kernel is a third as fast in bfloat16 as two matrix products.
    slow_kernel = query.is_cpu and query.dtype == torch.bfloat16 and key.shape[1] <= MAX_KEPT_KEYS
    if slow_kernel or layer.softcap or layer.sinks is not None:
        scores = (query.flatten(1, 2) @ key.mT).unflatten(1, query.shape[1:3])
        weights = layer.weights(scores, block.hidden_within(layer.window, every_key=False))
        return (weights.flatten(1, 2) @ value).unflatten(1, query.shape[1:3])
    keys, values = (each[:, None].expand(-1, query.shape[2], -1, -1) for each in (key, value))
    fused = torch.nn.functional.scaled_dot_product_attention
    return fused(query.transpose(1, 2), keys, values, block.bias(layer.window, query.dtype), scale=1.0).transpose(1, 2)
