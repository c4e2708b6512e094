"""Sequences as a tree of their prefixes, so that a model computes once what siblings have in common."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class PrefixTree:
    """A node is a distinct prefix. Tokens are counted through the packed sequences."""

    token_of: Tensor  # for each node, a token that ends its prefix
    node_of: Tensor  # for each token
    paths: Tensor  # each branch's nodes from the root on, packed
    depths: list[int]  # of each branch's path
    own: list[int]  # how many nodes at the end of its path no earlier branch has; they are numbered in this order

    @classmethod
    def of(cls, tokens: list[int], offsets: list[int]) -> "PrefixTree":
        rows = sorted((tokens[start:end], start) for start, end in itertools.pairwise(offsets))
        node_of = [0] * len(tokens)
        token_of: list[int] = []
        paths: list[int] = []
        depths, own = [], []
        previous: list[int] = []
        path: list[int] = []
        for row, start in rows:  # sorted, so no earlier row shares more with this one than the last did
            if row != previous:
                shared = next((place for place, token in enumerate(previous) if token != row[place]), len(previous))
                own.append(len(row) - shared)
                depths.append(len(row))
                path = [*path[:shared], *range(len(token_of), len(token_of) + own[-1])]
                token_of += range(start + shared, start + len(row))
                paths += path
            node_of[start : start + len(row)], previous = path, row
        return cls(torch.tensor(token_of), torch.tensor(node_of), torch.tensor(paths), depths, own)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """[1, heads, nodes, head size] to [1, nodes, heads, head size]: a node sees itself and its ancestors."""
        keys, values = (each.index_select(2, self.paths).split(self.depths, 2) for each in (key, value))
        causal = torch.ones(max(self.depths), max(self.depths), dtype=torch.bool).tril()
        outputs = [
            torch.nn.functional.scaled_dot_product_attention(
                q, k, v, causal[depth - q.shape[2] : depth, :depth], scale=scale, enable_gqa=True
            )
            for q, k, v, depth in zip(query.split(self.own, 2), keys, values, self.depths, strict=True)
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)
