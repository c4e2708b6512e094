"""Lays out a batch of any size over mini-batches and ranks, with as little padding as will do."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions

# Groups stay together only if that spares the slowest rank this share of its tokens.
LEAST_SAVING = 0.2


class Row(NamedTuple):
    """One sequence of the batch. Lengths are in tokens, and `length` includes the prompt."""

    group: str
    length: int
    prompt_length: int


@dataclass(frozen=True)
class Pass:
    """How one of verl's stages cuts up a batch."""

    ranks: int
    micro_batch: int | None = None  # the most rows in one; None if verl fills them by tokens
    mini_batches: int = 1
    pipeline: int = 1  # the number of a rank's micro-batches must be a multiple of this

    @property
    def shares(self) -> int:
        return self.ranks * self.mini_batches * self.pipeline

    def micro_batch_for(self, rows: int) -> int | None:
        """Returns the largest size, within the configured one, that cuts `rows` evenly and so spares padding."""
        if not self.micro_batch:
            return None
        share = rows // self.shares
        return max(size for size in range(1, self.micro_batch + 1) if share % size == 0)

    def without(self, keys: Sequence[str], needless: Collection[str]) -> list[str]:
        """Leaves as many needless rows out of a padded batch as still lets it be cut into the same micro-batches."""
        one_round = self.shares * (self.micro_batch_for(len(keys)) or 1)
        spare = [key for key in keys if key in needless]
        left_out = set(spare[len(spare) % one_round :])
        return [key for key in keys if key not in left_out]


def padded_size(rows: int, update: Pass, others: Sequence[Pass] = ()) -> int:
    """Returns the fewest rows that every pass can cut evenly, with no more micro-batches than the update needs."""
    share = math.ceil(rows / update.shares)
    if update.micro_batch:
        share = _round_up(share, math.ceil(share / update.micro_batch))
    return _round_up(share * update.shares, math.lcm(update.shares, *(other.shares for other in others)))


def deal(rows: Sequence[Row], size: int, ranks: int, mini_batches: int, shares_prefixes: bool = False) -> list[int]:
    """Returns the order in which verl is to get `size` rows. Places from `len(rows)` on are padding.

    verl gives each rank an equal run of the batch, and each rank cuts its run into mini-batches. Here the mini-batches
    differ by at most one real row, and so do the ranks within each.
    """
    in_groups = [place for places in _by_group(rows, range(len(rows))) for place in places]
    padding = iter(range(len(rows), size))
    cell_size = size // (ranks * mini_batches)
    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    for count in _even_counts(len(rows), mini_batches):
        mini_batch = in_groups[:count]
        in_groups = in_groups[count:]
        cells = _balanced(rows, mini_batch, ranks)
        if shares_prefixes and ranks > 1:
            cells = _together_if_it_pays(rows, mini_batch, cells)
        for places, cell in zip(by_rank, cells, strict=True):
            places += cell + [next(padding) for _ in range(cell_size - len(cell))]
    return [place for places in by_rank for place in places]


def _balanced(rows: Sequence[Row], places: list[int], ranks: int) -> list[list[int]]:
    """Uses verl's own balancer. That wants equal counts, so empty rows fill the last round."""
    empty = [0] * (-len(places) % ranks)
    workloads = [calculate_workload(rows[place].length) for place in places] + empty
    parts = get_seqlen_balanced_partitions(workloads, ranks, equal_size=True)
    return [[places[number] for number in part if number < len(places)] for part in parts]


def _together_if_it_pays(rows: Sequence[Row], places: list[int], balanced: list[list[int]]) -> list[list[int]]:
    together = _together(rows, places, len(balanced))
    slowest_balanced = max(sum(rows[place].length for place in cell) for cell in balanced)
    slowest_together = max(_distinct_tokens(rows, cell) for cell in together)
    return together if slowest_together < (1 - LEAST_SAVING) * slowest_balanced else balanced


def _together(rows: Sequence[Row], places: list[int], ranks: int) -> list[list[int]]:
    """Keeps groups together. The largest goes first, to the least loaded of the ranks that can take most of it."""
    room = _even_counts(len(places), ranks)
    loads = [0] * ranks
    cells: list[list[int]] = [[] for _ in range(ranks)]
    groups = sorted(_by_group(rows, places), key=lambda group: (len(group), _distinct_tokens(rows, group)))
    for group in reversed(groups):
        while group:
            rank = min(range(ranks), key=lambda rank: (-min(room[rank], len(group)), loads[rank]))
            taken = group[: room[rank]]
            group = group[room[rank] :]
            cells[rank] += taken
            room[rank] -= len(taken)
            loads[rank] += _distinct_tokens(rows, taken)
    return cells


def _distinct_tokens(rows: Sequence[Row], places: Sequence[int]) -> int:
    """Estimates the tokens to compute, counting each group's prompt once."""
    total = 0
    for group in _by_group(rows, places):
        prompt_length = min(rows[place].prompt_length for place in group)
        total += prompt_length + sum(rows[place].length - prompt_length for place in group)
    return total


def _by_group(rows: Sequence[Row], places: Sequence[int]) -> list[list[int]]:
    members = defaultdict(list)
    for place in places:
        members[rows[place].group].append(place)
    return list(members.values())


def _even_counts(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
