"""Attention for one pass of the sampler: a few new tokens of many sequences, over their cached prefixes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from verl_plugins.engine.prefixes import Block, Layer
from verl_plugins.engine.sampling.cache import PrefixCache

MAX_QUERIES = 256  # of one group, so that its scores stay small
MAX_PADDING_BYTES = 1 << 21  # reading more takes longer than the calls for another group
QUERIES_PER_READ = 8  # attending to a key this often takes as long as gathering it
LONG_PATH_BYTES = 1 << 21  # in one layer; from here on, gathering a path for each segment is the main cost


class Segment(NamedTuple):
    """One sequence's part in a pass."""

    path: np.ndarray  # its slots in the cache
    queries: int  # the last so many are computed in this pass
    start: int  # the place of the first of those among the pass's tokens


class CachedLayout:
    """A `Layout` that writes the pass's keys and values to the cache, and attends along each path.

    Long segments with much of their path in common attend together. So do short ones of about one shape.
    """

    def __init__(self, cache: PrefixCache, segments: Sequence[Segment], device: torch.device) -> None:
        self._cache = cache
        slots = np.concatenate([segment.path[-segment.queries :] for segment in segments])
        self._slots = torch.from_numpy(slots).to(device)
        long: list[Segment] = []
        short: list[Segment] = []
        for segment in _split_long(segments):
            is_long = len(segment.path) * cache.layer_bytes > LONG_PATH_BYTES
            (long if is_long else short).append(segment)
        self._groups: list[_Family | _Group] = [_Family(family, device) for family in _group_by_path(long)]
        self._groups += [_Group(group, len(slots), device) for group in _group_by_shape(short, cache.layer_bytes)]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        stored = self._cache.store(layer.index, self._slots, key, value)
        query = query * layer.scale
        key_heads, tokens, *rest = query.shape
        output = query.new_empty(key_heads, tokens + 1, *rest)  # a spare place takes the padding's
        for group in self._groups:
            output.index_copy_(1, group.output_places, group.attend(query, stored, layer))
        return output[:, :-1]


class _Family:
    """Segments with like paths. Each key is gathered once, and a mask keeps a query to its own path."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        slots = np.unique(np.concatenate([segment.path for segment in segments]))
        key_depths = np.zeros(len(slots), np.int64)
        places, query_depths, hidden = [], [], []
        for segment in segments:
            depths = np.arange(len(segment.path))
            on_path = np.searchsorted(slots, segment.path)
            key_depths[on_path] = depths
            own_depths = depths[-segment.queries :, None]
            mask = np.ones((segment.queries, len(slots)), bool)
            mask[:, on_path] = depths > own_depths
            places.append(segment.start + np.arange(segment.queries))
            query_depths.append(own_depths)
            hidden.append(mask)
        self.output_places = torch.as_tensor(np.concatenate(places), device=device)
        self._block = Block(
            keys=torch.as_tensor(slots, device=device),
            hidden=torch.as_tensor(np.concatenate(hidden), device=device),
            key_depths=torch.as_tensor(key_depths, device=device),
            query_depths=torch.as_tensor(np.concatenate(query_depths), device=device),
        )

    def attend(self, query: Tensor, stored: Tensor, layer: Layer) -> Tensor:
        """Returns the outputs for `output_places`."""
        keys, values = _gather(stored, self._block.keys).transpose(1, 2)
        return self._block.attend(query.index_select(1, self.output_places), keys, values, layer)


class _Group:
    """Segments that attend together. Their stem is read once and in place, and their tails are gathered."""

    def __init__(self, segments: list[Segment], spare_place: int, device: torch.device) -> None:
        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array.flatten()).to(device)

        lengths = np.array([len(segment.path) for segment in segments])
        queries = np.array([segment.queries for segment in segments])
        starts = np.array([segment.start for segment in segments])
        cached = lengths - queries
        self._rows = len(segments)

        first_slot = int(segments[0].path[0])
        paths = np.full((self._rows, lengths.max()), first_slot)  # padded with a slot that is written
        for path, segment in zip(paths, segments, strict=True):
            path[: len(segment.path)] = segment.path
        stem_length = _stem_length(paths[:, : cached.min()], first_slot)
        self._stem = slice(first_slot, first_slot + stem_length)
        self._tail_slots = on_device(paths[:, stem_length:])

        steps = np.arange(queries.max())
        real_steps = np.minimum(steps, queries[:, None] - 1)  # a padding query repeats the last real one
        places = starts[:, None] + real_steps
        self._query_places = on_device(places)
        self.output_places = on_device(np.where(steps == real_steps, places, spare_place))
        self._query_depths = on_device(cached[:, None] + real_steps)[:, None]
        self._key_depths = torch.arange(paths.shape[1], device=device)
        self._hidden_in_tail = self._key_depths[stem_length:] > self._query_depths

    def attend(self, query: Tensor, stored: Tensor, layer: Layer) -> Tensor:
        """Returns the outputs for `output_places`. `stored` is what `PrefixCache.store` returned."""
        query = query.index_select(1, self._query_places)
        heads, queries, heads_per_key_head, size = query.shape
        stem_keys, stem_values = stored[:, :, self._stem]
        tail_keys, tail_values = _gather(stored, self._tail_slots).unflatten(2, (self._rows, -1))

        # All queries meet the stem in one product, and those of each row meet that row's tail.
        together = (heads, queries * heads_per_key_head)
        stem_scores = query.view(*together, size) @ stem_keys.mT
        tail_scores = (query.view(heads, self._rows, -1, size) @ tail_keys.mT).view(*together, -1)
        scores = torch.cat([stem_scores, tail_scores], -1).unflatten(1, (queries, heads_per_key_head))
        weights = layer.weights(scores, self._hidden(layer.window)).flatten(1, 2)

        on_stem, on_tail = weights.split([stem_scores.shape[-1], tail_scores.shape[-1]], -1)
        output = (on_tail.unflatten(1, (self._rows, -1)) @ tail_values).view(*together, size)
        return output.baddbmm_(on_stem, stem_values).view_as(query)

    def _hidden(self, window: int | None) -> Tensor:
        if not window:
            return self._hidden_in_tail
        distances = self._query_depths - self._key_depths
        return (distances < 0) | (distances >= window)


def _gather(stored: Tensor, slots: Tensor) -> Tensor:
    """Returns [keys and values, heads, slots, head size], from one gather."""
    _, heads, capacity, size = stored.shape
    offsets = capacity * torch.arange(2 * heads, device=stored.device)[:, None]
    return stored.view(-1, size).index_select(0, (slots + offsets).flatten()).view(2, heads, -1, size)


def _stem_length(paths: np.ndarray, first_slot: int) -> int:
    """Returns the length of the start that all paths share, as far as it lies in consecutive slots."""
    consecutive = first_slot + np.arange(paths.shape[1])
    differing = np.flatnonzero((paths != consecutive).any(0))
    return int(differing[0]) if len(differing) else paths.shape[1]


def _split_long(segments: Sequence[Segment]) -> list[Segment]:
    """Cuts the segments into pieces of at most `MAX_QUERIES`."""
    pieces = []
    for segment in segments:
        cached = len(segment.path) - segment.queries
        for done in range(0, segment.queries, MAX_QUERIES):
            queries = min(segment.queries - done, MAX_QUERIES)
            pieces.append(Segment(segment.path[: cached + done + queries], queries, segment.start + done))
    return pieces


def _group_by_path(segments: list[Segment]) -> Iterator[list[Segment]]:
    """Yields families. One ends where its next segment would be cheaper in a new one."""
    family: list[Segment] = []
    queries = keys = 0
    for segment in sorted(segments, key=lambda segment: segment.path.tobytes()):
        length = len(segment.path)
        new_keys = length - (_common_slots(family[-1].path, segment.path) if family else 0)
        together = _reads(queries + segment.queries, keys + new_keys)
        apart = _reads(queries, keys) + _reads(segment.queries, length)
        if family and (together > apart or queries + segment.queries > MAX_QUERIES):
            yield family
            family = []
            queries = keys = 0
            new_keys = length
        family.append(segment)
        queries += segment.queries
        keys += new_keys
    if family:
        yield family


def _common_slots(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).sum())  # paths that have parted never meet again


def _group_by_shape(segments: list[Segment], key_bytes: int) -> Iterator[list[Segment]]:
    """Yields groups of like segments. One ends where more padding would cost more than starting another."""
    group: list[Segment] = []
    max_queries = max_length = 0
    useful_reads = 0.0
    for segment in sorted(segments, key=lambda segment: (segment.queries.bit_length(), len(segment.path))):
        own_reads = _reads(segment.queries, len(segment.path))
        max_queries = max(max_queries, segment.queries)
        max_length = max(max_length, len(segment.path))
        rows = len(group) + 1
        wasted_reads = rows * _reads(max_queries, max_length) - useful_reads - own_reads
        is_wasteful = wasted_reads * key_bytes > MAX_PADDING_BYTES
        if group and (is_wasteful or rows * max_queries > MAX_QUERIES):
            yield group
            group = []
            max_queries = segment.queries
            max_length = len(segment.path)
            useful_reads = 0.0
        group.append(segment)
        useful_reads += own_reads
    if group:
        yield group


def _reads(queries: int, length: int) -> float:
    """Returns what a segment's attention costs, in reads of one key."""
    return length * (1 + queries / QUERIES_PER_READ)
