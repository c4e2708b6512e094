"""Plots the runs of compare.py, and prints what each arm needed to reach the highest level that all of them reach."""

import argparse
import sys
from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt

sys.path.append(str(Path(__file__).parents[1]))

from compare import ARMS, TARGET
from matplotlib.ticker import EngFormatter

from harness.experiment import RESULT, Point, curve

AXES = {"tokens": "generated tokens", "episode_tokens": "tokens, were no turn shared", "seconds": "seconds of training"}


def read_curves(folder: Path) -> dict[str, list[list[Point]]]:
    files = {arm: sorted(folder.glob(f"{arm}_[0-9]*/{RESULT}")) for arm in ARMS}
    curves = {arm: [points for file in found if (points := curve(file.parent))] for arm, found in files.items()}
    return {arm: seeds for arm, seeds in curves.items() if seeds}


def plot(curves: dict[str, list[list[Point]]], out: Path) -> None:
    figure, panels = plt.subplots(1, len(AXES), figsize=(12, 3.6), sharey=True, layout="constrained")
    for panel, (name, label) in zip(panels, AXES.items(), strict=True):
        for colour, (arm, seeds) in enumerate(curves.items()):
            for number, points in enumerate(seeds):
                costs, success = [getattr(each, name) for each in points], [100 * each.success for each in points]
                panel.plot(costs, success, color=f"C{colour}", linewidth=1.2, label=None if number else arm)
        panel.axhline(100 * TARGET, color="grey", linestyle=":")
        panel.set(xlabel=label, xlim=0)
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panels[0].set_ylabel("shadow success, %")
    panels[0].legend()
    figure.suptitle("A tiny model on a CPU; a line for each seed")
    figure.savefig(out, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="?", default=Path("runs/compare"))
    parser.add_argument("--out", type=Path, default=Path("docs/comparison.png"))
    args = parser.parse_args()
    if not (curves := read_curves(args.runs)):
        parser.error(f"{args.runs} holds no finished run of compare.py")
    plot(curves, args.out)
    common = min(max(each.success for each in points) for seeds in curves.values() for points in seeds)
    for level in dict.fromkeys((min(common, TARGET), TARGET)):
        print(f"To {level:.1%}: the median, then each seed")
        for arm, seeds in curves.items():
            reached = [next((each for each in points if each.success >= level), None) for points in seeds]
            costs = {
                name: [getattr(each, name, float("inf")) for each in reached] for name in (*AXES, "prefill_tokens")
            }
            print(
                f"  {arm}:",
                *(f"{name} {median(each):.0f} {[round(x, 0) for x in each]};" for name, each in costs.items()),
            )


if __name__ == "__main__":
    main()
