"""Rows of tokens as a tree of their prefixes, in which a token attends to its ancestors."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from verl_plugins.engine.prefixes.attention import Layer
from verl_plugins.engine.prefixes.block import Block

Rows = Sequence[list[int]]

BLOCK = 256  # nodes that attend together: their scores should stay in the processor's cache
MAX_KEPT_COPIES = 16  # of a key, on average, by the blocks that see it; this keeps memory linear


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the start that two sequences have in common."""
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return place
    return min(len(first), len(second))


def packed_starts(rows: Rows) -> list[int]:
    """Returns where each row starts, when the rows are laid end to end."""
    return list(itertools.accumulate(map(len, rows), initial=0))[:-1]


class _Span(NamedTuple):
    """The sizes of a block. The host knows them, and so need not wait for the device."""

    start: int
    size: int
    ancestors: int  # of its first node
    common_ancestors: int  # of all its nodes


@dataclass(frozen=True)
class PrefixTree:
    """A `Layout` with a node for each distinct prefix of some rows.

    Nodes are numbered depth first. Tokens are numbered through the rows, laid end to end.
    """

    token_of: np.ndarray  # for each node, a token that ends its prefix
    node_of: np.ndarray  # for each token
    depths: Tensor
    ends: Tensor  # a node's descendants are the nodes from it up to its end
    spans: list[_Span]

    @classmethod
    def of(cls, rows: Rows, device: torch.device | str = "cpu", known: int = 0) -> Self:
        """Builds the tree of `rows`.

        The first `known` tokens of every row must be alike. They are only keys: `token_of` and
        `node_of` leave them out, and `attend` takes no queries for them.
        """
        tokens = sum(map(len, rows))
        node_of, token_of, depths, ends = np.zeros((4, tokens), np.int64)
        count = 0
        previous: list[int] = []
        path = np.zeros(0, np.int64)
        # In sorted order, no earlier row shares more with a row than the one just before it.
        for row, start in sorted(zip(rows, packed_starts(rows), strict=True)):
            shared = shared_length(previous, row)
            new_nodes = np.arange(count, count + len(row) - shared)
            count += len(new_nodes)
            depths[new_nodes] = np.arange(shared, len(row))
            token_of[new_nodes] = start + depths[new_nodes]
            path = np.concatenate([path[:shared], new_nodes])
            node_of[start : start + len(row)] = path
            ends[path] = count
            previous = row

        spans = []
        for start in range(known, count, BLOCK):
            block_depths = depths[start : min(start + BLOCK, count)]
            spans.append(_Span(start, len(block_depths), int(block_depths[0]), int(block_depths.min())))
        on_device = torch.from_numpy(np.stack([depths[:count], ends[:count]])).to(device)
        return cls(token_of[known:count], node_of - known, on_device[0], on_device[1], spans)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """Lets each node see itself and its ancestors."""
        queries = (query * layer.scale).split(BLOCK, 1)
        # Tokens first, so that all heads of one are gathered in one copy.
        key = key.transpose(0, 1)
        value = value.transpose(0, 1)
        key_counts = [span.ancestors + span.size for span in self.spans]
        outputs = []
        if sum(key_counts) <= MAX_KEPT_COPIES * len(key):
            seen = torch.cat([block.keys for block in self._kept_blocks])
            keys = key.index_select(0, seen).split(key_counts)
            values = value.index_select(0, seen).split(key_counts)
            for number, block in enumerate(self._kept_blocks):
                outputs.append(block.attend(queries[number], keys[number], values[number], layer))
        else:
            # One block's keys and mask exist at a time, and the backward pass makes them again.
            recomputed = partial(checkpoint, self._attend_in, use_reentrant=False, preserve_rng_state=False)
            for span, own in zip(self.spans, queries, strict=True):
                outputs.append(recomputed(span, own, key, value, layer))
        return torch.cat(outputs, 1)

    def _attend_in(self, span: _Span, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        block = self._block(span)
        return block.attend(query, key.index_select(0, block.keys), value.index_select(0, block.keys), layer)

    @cached_property
    def _kept_blocks(self) -> list[Block]:
        return [self._block(span) for span in self.spans]

    def _block(self, span: _Span) -> Block:
        # Depth first, an earlier node that any of a block's nodes can see is an ancestor of the first.
        is_seen = self.ends[: span.start + span.size] > span.start
        keys = torch.nonzero_static(is_seen, size=span.ancestors + span.size)[:, 0]
        own = keys[span.ancestors :, None]
        partly_seen = keys[span.common_ancestors :]
        hidden = (partly_seen > own) | (self.ends[partly_seen] <= own)
        return Block(keys, hidden, self.depths[keys], self.depths[own])
