"""Plots the lines of `compare.py --json`: a row for each task, against compute and against time."""

import argparse
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

sys.path.append(str(Path(__file__).parents[1]))

from compare import DEFAULT_ARMS, read_results
from matplotlib.ticker import EngFormatter

COSTS = ("compute, in tokens", "seconds of training")  # a point of a curve has these, then its success


def plot(runs: list[dict[str, Any]], out: Path) -> None:
    tasks = list(dict.fromkeys(run["task"] for run in runs))
    size = (10, 3.2 * len(tasks))
    figure, rows = plt.subplots(len(tasks), len(COSTS), figsize=size, sharey="row", layout="constrained", squeeze=False)
    for run in runs:
        panels, arm = rows[tasks.index(run["task"])], run["arm"]
        *costs, success = zip(*run["curve"], strict=True)
        for panel, cost, label in zip(panels, costs, COSTS, strict=True):
            panel.plot(cost, [100 * each for each in success], f"C{DEFAULT_ARMS.index(arm)}", linewidth=1.2, label=arm)
            panel.set(xlabel=label)
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panels[0].set_ylabel(f"{run['task']}: shadow success, %")
    by_arm = {line.get_label(): line for panel in figure.axes for line in panel.lines}
    rows[0][0].legend(by_arm.values(), by_arm)
    figure.suptitle("A tiny model on a CPU; a line for each seed")
    figure.savefig(out, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", type=Path, nargs="?", default=Path("docs/comparison.jsonl"))
    parser.add_argument("--out", type=Path, default=Path("docs/comparison.png"))
    args = parser.parse_args()
    if not (runs := [run for run in read_results(args.lines) if run["arm"] in DEFAULT_ARMS]):
        parser.error(f"{args.lines} holds no curve of compare.py")
    plot(runs, args.out)


if __name__ == "__main__":
    main()
