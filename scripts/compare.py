"""Ballast beside what its users would use instead: generated tokens and time to a level of shadow success.

Finished runs are not repeated, and an interrupted one resumes. Further arguments are overrides for every arm.
"""

import argparse
import json
import math
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from harness import experiment
from harness.experiment import Budget, Point
from verl_plugins.trainer.recipe import load_recipe


class Tuning(NamedTuple):
    rate: float
    passes: int  # over a group in all. An arm that reuses its groups spreads them over its steps


class Task(NamedTuple):
    recipe: str
    tokens: int  # that a run may generate
    target: float  # the start policy's success, plus 95% of what the better baseline gains by its plateau
    tunings: dict[str, Tuning]  # from --search; an arm that is not listed has Ballast's
    searched: tuple[Tuning, ...] = (Tuning(3e-4, 3), Tuning(3e-4, 6), Tuning(1e-4, 6))
    search_tokens: int = 75_000
    evaluate_every: int = 3  # steps
    overrides: tuple[str, ...] = ()


TASKS = {
    "aftersales": Task("aftersales_tiny", 600_000, 0.68, {"ballast": Tuning(3e-4, 6), "grpo": Tuning(3e-4, 3)}),
    "babyai": Task(
        "babyai_cpu",
        tokens=105_000,
        target=0.57,
        tunings={"ballast": Tuning(1e-4, 6), "dapo": Tuning(3e-4, 3)},
        search_tokens=60_000,
        evaluate_every=6,
        overrides=("ballast.tickets.shadow=500",),
    ),
    "reasoning": Task(
        "reasoning_cpu",
        tokens=54_000,
        target=0.44,
        tunings={"ballast": Tuning(3e-4, 3)},
        searched=(Tuning(1e-4, 3), Tuning(1e-4, 6), Tuning(3e-4, 3)),
        search_tokens=20_000,
        evaluate_every=5,
        overrides=("ballast.tickets.shadow=1000",),
    ),
}
DEFAULT_ARMS = ("ballast", "grpo", "dapo", "pools")
ABLATIONS = {
    "no_reuse": ("ballast.router.reuse_steps=0",),
    "whole_failures": ("ballast.rollout.end_doomed=false",),
    "sampled": ("ballast.router.trained_rollouts=2",),
    "best_rollout": ("ballast.router.trained_rollouts=1", "ballast.router.pick=best"),
    "replay": ("ballast.router.replay_share=0.25",),
    "full_batches": ("ballast.router.min_fill=1",),
    "even_draws": ("ballast.router.explore=1",),
    "low_kl_target": ("ballast.kl.target=0.1",),
    "fixed_beta": ("ballast.kl.adaptive=false",),
    "token_ratio": ("ballast.ratio.level=token",),
    "late_stages": ("ballast.router.unlock_rate=0.75",),
    "no_stages": ("+baseline=no_stages",),
}
ARMS = {
    **{arm: (f"+baseline={arm}",) for arm in DEFAULT_ARMS},
    **ABLATIONS,
    "reference": ("+variant=reference",),
}
SEARCH_SEED = 0
MAX_STEPS = 1000
CONSTANT_RATE = "actor_rollout_ref.actor.optim.lr_scheduler_type=constant"  # arms take different numbers of steps


def summary(arm: str, seed: int, tuning: Tuning, points: list[Point], target: float) -> dict[str, object]:
    reached = next((point for point in points if point.success >= target), None)
    last = points[-1]
    return {
        "arm": arm,
        "seed": seed,
        "tokens_to_target": reached and reached.tokens,
        "seconds_to_target": reached and round(reached.seconds),
        "compute_to_target": reached and reached.compute,
        "compute": last.compute,
        "tokens": last.tokens,
        "seconds": round(last.seconds),
        "final_success": round(last.success, 4),
        "kinds": last.kinds,
        "steps": last.step,
        "lr": tuning.rate,
        "passes": tuning.passes,
        "curve": [[point.compute, round(point.seconds), round(point.success, 4)] for point in points],
        "curve_tokens": [point.tokens for point in points],
    }


def budget_of(task: Task, args: argparse.Namespace) -> Budget:
    if args.tokens or args.budget:
        return Budget(args.steps, args.tokens or math.inf, args.budget or math.inf)
    return Budget(args.steps, task.search_tokens if args.search else task.tokens)


def tuned(task: Task, overrides: list[str], tuning: Tuning) -> list[str]:
    """Returns the overrides that give an arm this rate and number of passes."""
    settings = load_recipe(task.recipe, overrides, with_verl=True).settings
    steps = 1 + settings.router.reuse_steps if settings.enable else 1
    actor = "actor_rollout_ref.actor"
    return [f"{actor}.optim.lr={tuning.rate}", f"{actor}.ppo_epochs={max(tuning.passes // steps, 1)}"]


def start_policy(task: Task, out: Path) -> list[str]:
    """The override that names it. After-sales has its own, and `ballast sft` makes the others once."""
    if task.recipe == "aftersales_tiny":
        return []
    folder = out.absolute() / "start"
    if not (folder / "tokenizer.json").exists():
        command = [sys.executable, "-m", "verl_plugins.cli", "sft", "--recipe", task.recipe, "--out", str(folder)]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return [f"actor_rollout_ref.model.path={folder}"]


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=TASKS, default="aftersales")
    parser.add_argument("--arms", type=lambda text: text.split(","), default=DEFAULT_ARMS)
    parser.add_argument("--seeds", type=lambda text: [int(seed) for seed in text.split(",")], default=[1, 2, 3])
    parser.add_argument("--search", action="store_true", help="try rates and passes on one short seed instead")
    parser.add_argument("--target", type=float, help="the success whose cost is reported; default: the task's")
    parser.add_argument("--tokens", type=int, help="a run stops at this many generated tokens; default: the task's")
    parser.add_argument("--budget", type=int, help="or at this much compute, in place of the task's tokens")
    parser.add_argument("--steps", type=int, default=MAX_STEPS, help="or after this many steps")
    parser.add_argument("--out", type=Path, default=Path("runs/compare"))
    parser.add_argument("--json", action="store_true")
    args, extra = parser.parse_known_args()
    unknown = [arm for arm in args.arms if arm not in ARMS] + [word for word in extra if "=" not in word]
    if unknown:
        parser.error(f"{unknown[0]!r} is neither an override nor an arm: choose from {', '.join(ARMS)}")
    return args, extra


def main() -> None:
    args, extra = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the run under way ends too
    task, out = TASKS[args.task], args.out / args.task
    if args.search:
        runs = [(arm, SEARCH_SEED, tuning) for arm in args.arms for tuning in task.searched]
    else:
        own = task.tunings["ballast"]
        runs = [(arm, seed, task.tunings.get(arm, own)) for seed in args.seeds for arm in args.arms]
    common = [*start_policy(task, out), CONSTANT_RATE, *task.overrides, *extra]
    every = min(task.evaluate_every, args.steps)
    for arm, seed, tuning in runs:
        folder = out / (f"search/{arm}_{tuning.rate}_{tuning.passes}" if args.search else f"{arm}_{seed}")
        overrides = [*ARMS[arm], f"ballast.seed={seed}", *tuned(task, [*ARMS[arm], *common], tuning), *common]
        points = experiment.run(folder, overrides, budget_of(task, args), every, task.recipe)
        if not points:
            raise SystemExit(f"{arm} spent its budget before its first evaluation: raise --tokens or --budget")
        line = {"task": args.task, **summary(arm, seed, tuning, points, args.target or task.target)}
        brief = "  ".join(f"{name}={value}" for name, value in line.items() if not name.startswith("curve"))
        print(json.dumps(line) if args.json else brief, flush=True)


if __name__ == "__main__":
    main()
