"""Short CPU runs of known failures, each with and without its cure. Finished runs are not repeated."""

import argparse
import sys
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[1]))

from rich import box
from rich.console import Console
from rich.table import Table

from harness import experiment

STEPS, SEED, LAST_STEPS = 20, 1, 5
GULLIBLE = (
    "verifier._target_=studies.planted_verifiers.Gullible",
    "+verifier@ballast.shadow.verifier=state",
)
LEAKY = (
    "data.custom_cls.path=pkg://studies.leaky_loop",
    "ballast.monitors.mask_guard=false",
    "ballast.tis.enable=false",
)
RUNS = {
    "recipe": (),
    "no_router": ("ballast.router.enable=false",),
    "stale": ("+fault=engine", "ballast.cpu.server.weight_lag=6", "ballast.tis.enable=false"),
    "stale_truncated": (
        "+fault=engine",
        "ballast.cpu.server.weight_lag=6",
    ),
    "gullible_leaky": (*GULLIBLE, *LEAKY),
    "gullible": GULLIBLE,
    **{f"ratio_{level}": (f"ballast.ratio.level={level}",) for level in ("token", "trajectory")},
    "fixed_beta": ("ballast.kl.adaptive=false", "ballast.kl.beta=0.05"),
    "low_kl_target": ("ballast.kl.target=0.02",),  # 20 steps do not reach the recipe's
    "k2": ("actor_rollout_ref.rollout.n=2",),
    "k4": ("actor_rollout_ref.rollout.n=4",),
    "ppo": ("+baseline=ppo",),
}


class Study(NamedTuple):
    runs: tuple[str, ...]
    metrics: tuple[str, ...]


STUDIES = {
    "all_wrong_groups": Study(("no_router", "recipe"), ("ballast/transfer_rate", "ballast/shadow/transfer_rate")),
    "stale_rollouts": Study(("stale", "stale_truncated", "recipe"), ("rollout_corr/k3_kl", "actor/ppo_kl")),
    "tool_returns": Study(("gullible_leaky", "gullible", "recipe"), ("ballast/reward", "ballast/shadow/reward")),
    "ratio_levels": Study(("ratio_token", "recipe", "ratio_trajectory"), ("actor/pg_clipfrac", "actor/ppo_kl")),
    "beta": Study(("fixed_beta", "recipe", "low_kl_target"), ("ballast/beta", "ballast/kl")),
    "group_size": Study(("k2", "k4", "recipe"), ("ballast/rollouts", "ballast/trained_groups")),
    "critic": Study(("ppo", "no_router"), ("actor/perf/max_memory_allocated_gb", "timing_s/step")),
}


def late_mean(steps: list[dict[str, Any]], metric: str) -> str:
    values = [step[metric] for step in steps[-LAST_STEPS:] if step.get(metric) is not None]
    return f"{fmean(values):.3g}" if values else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    parser.add_argument("--out", type=Path, default=Path("runs/reproduce"))
    args = parser.parse_args()
    for name in args.only:
        study = STUDIES[name]
        table = Table("run", *study.metrics, "tokens", "shadow success", title=name, box=box.MARKDOWN)
        for run in study.runs:
            overrides = (f"ballast.seed={SEED}", *RUNS[run])
            end = experiment.run(args.out / run, overrides, STEPS, STEPS, budget=float("inf"), target=float("inf"))[-1]
            steps = [data for _, data in sorted(experiment.logged_steps(args.out / run).items())][:STEPS]
            table.add_row(
                run, *(late_mean(steps, each) for each in study.metrics), f"{end.tokens:,}", f"{end.success:.0%}"
            )
        Console(width=160).print(table)


if __name__ == "__main__":
    main()
