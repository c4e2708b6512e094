"""Deals a batch's rows to the ranks so that a group's stay together."""

from collections import defaultdict
from collections.abc import Hashable, Sequence


def order_by_rank(groups: Sequence[Hashable], lengths: Sequence[int], ranks: int) -> list[int]:
    """Row numbers, an equal share for each rank in turn. The largest group goes first, to the least loaded rank."""
    members = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    share, loads = len(groups) // ranks, [0] * ranks
    dealt: list[list[int]] = [[] for _ in range(ranks)]
    for rows in sorted(members.values(), key=lambda rows: (-len(rows), -sum(lengths[row] for row in rows))):
        while rows:
            rank = min(range(ranks), key=lambda each: (-min(share - len(dealt[each]), len(rows)), loads[each]))
            room = share - len(dealt[rank])
            dealt[rank] += rows[:room]
            loads[rank] += sum(lengths[row] for row in rows[:room])
            rows = rows[room:]
    # By group and not by size, or a rank's first mini-batch would always have the longest episodes.
    return [row for rows in dealt for row in sorted(rows, key=lambda row: (members[groups[row]][0], row))]
