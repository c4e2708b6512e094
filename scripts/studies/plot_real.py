"""Plots the learning curves that `make demo-real` leaves in its results folder."""

import argparse
import json
import sys
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt

sys.path.append(str(Path(__file__).parents[1]))

from demo_real import LABELS
from matplotlib.ticker import EngFormatter

WINDOW = 5  # a step has few tickets, so its own mean is mostly noise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=Path("runs/aftersales_smollm_results"))
    folder = parser.parse_args().results
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for colour, (arm, points) in enumerate(json.loads((folder / "curves.json").read_text()).items()):
        for panel, name in zip(panels, ("reward", "kl"), strict=True):
            compute, values = zip(*((each["compute"], each[name]) for each in points if name in each), strict=True)
            means = [fmean(values[max(end - WINDOW, 0) : end]) for end in range(1, len(values) + 1)]
            panel.plot(compute, values, ".", color=f"C{colour}", alpha=0.4)
            panel.plot(compute, means, color=f"C{colour}", label=LABELS[arm])
    for panel, label in zip(panels, ("reward of training episodes", "KL to the start policy, per token"), strict=True):
        panel.set(xlabel="compute, in tokens of a forward pass", ylabel=label)
        panel.xaxis.set_major_formatter(EngFormatter())
    panels[0].legend()
    figure.suptitle(f"SmolLM2-135M on a CPU, one seed each; lines are means of {WINDOW} steps")
    figure.savefig(folder / "curves.png", dpi=90)


if __name__ == "__main__":
    main()
