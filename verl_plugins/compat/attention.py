"""The attention and cache classes of the first release, on top of today's."""

from collections import OrderedDict

from torch import Tensor

from ..prefixes import tree as trees
from ..prefixes.attention import Layer, tree_attention
from ..sampling.request import Request


class TurnCache:
    """Keys and values of whole sequences. The decoder keeps a `PrefixCache` instead."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: OrderedDict[tuple[int, ...], Tensor] = OrderedDict()
        self._max_bytes = max_bytes

    def longest_prefix(self, request: Request) -> Tensor | None:
        ends = [index for index, token in enumerate(request.prompt) if token in request.stop_ids]
        found = (self._entries.get(tuple(request.prompt[:end])) for end in reversed(ends))
        return next((entry for entry in found if entry is not None), None)

    def add(self, tokens: list[int], keys_values: Tensor) -> None:
        self._entries.setdefault(tuple(tokens), keys_values)
        while sum(entry.nbytes for entry in self._entries.values()) > self._max_bytes:
            self._entries.popitem(last=False)

    def clear(self) -> None:
        self._entries.clear()


class PrefixTree(trees.PrefixTree):
    """Also attends on tensors in transformers' layout, given a scale in place of a `Layer`."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: Layer | float) -> Tensor:
        if isinstance(scale, Layer):
            return super().attend(query, key, value, scale)
        return tree_attention(_FirstLayer, query, key, value, None, tree=self, scaling=scale)[0]


class _FirstLayer:
    layer_idx = 0


def packed_attention(
    module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    position_ids: Tensor,
    scaling: float,
    tree: trees.PrefixTree | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Without a tree, each sequence of the packed row attends to itself."""
    starts, length = (position_ids[0] == 0).nonzero()[:, 0].tolist(), query.shape[2]
    tree = tree or PrefixTree.of(list(range(length)), [*starts, length])
    return tree_attention(_FirstLayer, query, key, value, mask, tree=tree, scaling=scaling)
