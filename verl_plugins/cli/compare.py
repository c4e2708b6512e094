"""`ballast compare`"""

import json
import math
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ..errors import BadInput
from ..evaluation import Z
from ..run.notices import warn
from ..run.saved import SavedEpisode, read_saved
from ..verifiers.attempt import Record
from .output import print_table, printable

FLIPS_SHOWN = 10


class Pair(NamedTuple):
    """One ticket's success rate in each evaluation."""

    task_id: str
    kind: str
    first: float
    second: float


def run(args: Namespace) -> None:
    first, second = _by_ticket(args.first), _by_ticket(args.second)
    shared = [name for name in first if name in second and first[name][0].ticket == second[name][0].ticket]
    if not shared:
        raise BadInput(f"{args.first} and {args.second} have no scored ticket in common")
    if first[shared[0]][0].setup.get("rules") != second[shared[0]][0].setup.get("rules"):
        warn("the two evaluations had different verifiers or episode settings")
    pairs = [
        Pair(name, first[name][0].kind, *(fmean(each.success for each in side[name]) for side in (first, second)))
        for name in sorted(shared)
    ]
    report = _difference(pairs) | {
        "kinds": {
            kind: _difference([each for each in pairs if each.kind == kind]) for kind in sorted({p.kind for p in pairs})
        },
        "gained": [each.task_id for each in pairs if each.first < 0.5 <= each.second],
        "lost": [each.task_id for each in pairs if each.second < 0.5 <= each.first],
        "unpaired": len(first.keys() | second.keys()) - len(pairs),
    }
    if args.json:
        print(json.dumps(report))
    else:
        _print(report)


def _by_ticket(path: Path) -> dict[str, list[SavedEpisode]]:
    tickets = defaultdict(list)
    for each in read_saved(path):
        if each.reward is not None:
            tickets[each.task_id].append(each)
    return dict(tickets)


def _difference(pairs: list[Pair]) -> Record:
    """Half a ticket is added to each of the four outcomes, so that a few that all agree do not look certain."""
    changes, count = [each.second - each.first for each in pairs], len(pairs) + 2
    centre = sum(changes) / count
    margin = Z * math.sqrt(((sum(each**2 for each in changes) + 1) / count - centre**2) / count)
    return {
        "tickets": len(pairs),
        "a": fmean(each.first for each in pairs),
        "b": fmean(each.second for each in pairs),
        "difference": fmean(changes),
        "interval": (max(min(centre - margin, fmean(changes)), -1.0), min(max(centre + margin, fmean(changes)), 1.0)),
    }


def _print(report: Record) -> None:
    def row(kind: str, each: Record) -> tuple[object, ...]:
        low, high = each["interval"]
        return (
            kind,
            each["tickets"],
            f"{each['a']:.0%}",
            f"{each['b']:.0%}",
            f"{each['difference']:+.0%}",
            f"{low:+.0%} to {high:+.0%}",
        )

    rows = [row(*each) for each in (*report["kinds"].items(), ("all", report))]
    print_table(("kind", "tickets", "A", "B", "B - A", "95% interval"), rows)
    low, high = report["interval"]
    print("B is better." if low > 0 else "A is better." if high < 0 else "The difference may be chance.")
    for label, names in (("Solved only by B", report["gained"]), ("Solved only by A", report["lost"])):
        if names:
            more = f" and {len(names) - FLIPS_SHOWN} more, which --json lists" * (len(names) > FLIPS_SHOWN)
            print(printable(f"{label}: {', '.join(names[:FLIPS_SHOWN])}{more}."))
    if report["unpaired"]:
        print(f"Left out: {report['unpaired']} tickets that only one has scored, or whose content differs.")
