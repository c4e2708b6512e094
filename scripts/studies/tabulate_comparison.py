"""The lines of `compare.py --json` as a table: for each task and arm, the median and then every seed."""

import argparse
import math
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1]))

from compare import TASKS, read_results

from verl_plugins.cli.output import print_table

COLUMNS = ("task", "arm", "final success, %", "thousands of compute to the target", "seconds to it")


class Outcome(NamedTuple):
    success: float
    compute: float  # this and the seconds are infinite for a run that never reached the target
    seconds: float


def outcome(curve: list[list[float]], target: float, budget: float) -> Outcome:
    within = [point for point in curve if point[0] <= budget]
    compute, seconds, _ = next((point for point in within if point[2] >= target), (math.inf,) * 3)
    return Outcome(100 * within[-1][2], compute / 1000, seconds)


def cell(seeds: tuple[float, ...]) -> str:
    middle, *each = ("never" if math.isinf(value) else f"{value:,.0f}" for value in (median(seeds), *seeds))
    return f"{middle} ({', '.join(each)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", type=Path, nargs="?", default=Path("docs/comparison.jsonl"))
    parser.add_argument("--budget", type=float, default=math.inf, help="read each run only up to this much compute")
    parser.add_argument("--target", type=float, help="default: each task's")
    args = parser.parse_args()
    runs = read_results(args.lines)
    if not runs or any(run["curve"][0][0] > args.budget for run in runs):
        parser.error(f"{args.lines} holds no curve of compare.py, or one that begins past the budget")
    outcomes = defaultdict(list)
    for run in sorted(runs, key=lambda run: (run["task"], run["seed"])):
        target = args.target or TASKS[run["task"]].target
        outcomes[run["task"], run["arm"]].append(outcome(run["curve"], target, args.budget))
    print_table(COLUMNS, [(*names, *map(cell, zip(*seeds, strict=True))) for names, seeds in outcomes.items()])


if __name__ == "__main__":
    main()
