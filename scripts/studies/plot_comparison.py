"""Plots the runs of compare.py: a row for each task, against compute and against time."""

import argparse
import sys
from pathlib import Path

import matplotlib.pyplot as plt

sys.path.append(str(Path(__file__).parents[1]))

from compare import DEFAULT_ARMS, TASKS
from matplotlib.ticker import EngFormatter

from harness.experiment import RESULT, Point, curve

AXES = {"compute": "compute, in tokens", "seconds": "seconds of training"}
Curves = dict[str, list[list[Point]]]  # by arm, one for each seed


def read_curves(folder: Path, budget: int) -> Curves:
    runs = {arm: sorted(folder.glob(f"{arm}_[0-9]*/{RESULT}")) for arm in DEFAULT_ARMS}
    return {
        arm: [[each for each in curve(file.parent) if each.compute <= budget] for file in files]
        for arm, files in runs.items()
    }


def plot(tasks: dict[str, Curves], out: Path) -> None:
    size = (10, 3.2 * len(tasks))
    figure, rows = plt.subplots(len(tasks), len(AXES), figsize=size, sharey="row", layout="constrained", squeeze=False)
    for panels, (task, curves) in zip(rows, tasks.items(), strict=True):
        for panel, (name, label) in zip(panels, AXES.items(), strict=True):
            for colour, (arm, seeds) in enumerate(curves.items()):
                for number, points in enumerate(seeds):
                    costs, success = [getattr(each, name) for each in points], [100 * each.success for each in points]
                    panel.plot(costs, success, color=f"C{colour}", linewidth=1.2, label=None if number else arm)
            panel.set(xlabel=label, xlim=0)
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panels[0].set_ylabel(f"{task}: shadow success, %")
    rows[0][0].legend()
    figure.suptitle("A tiny model on a CPU; a line for each seed")
    figure.savefig(out, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="?", default=Path("runs/compare"))
    parser.add_argument("--out", type=Path, default=Path("docs/comparison.png"))
    args = parser.parse_args()
    found = {name: read_curves(args.runs / name, task.budget) for name, task in TASKS.items()}
    if not (tasks := {name: curves for name, curves in found.items() if any(curves.values())}):
        parser.error(f"{args.runs} holds no run of compare.py")
    plot(tasks, args.out)


if __name__ == "__main__":
    main()
