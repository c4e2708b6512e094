"""Ballast beside what its users would use instead: tokens and time to 85% shadow success on `aftersales_cpu`.

Finished runs are not repeated, and an interrupted one resumes. Further arguments are overrides for every arm.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from harness import experiment
from harness.experiment import Point

ARMS = ("ballast", "no_stages", "grpo", "dapo", "pools")
TARGET, BUDGET_TOKENS, MAX_STEPS, EVERY = 0.85, 400_000, experiment.RECIPE_STEPS, 10
RATES, SEARCH_SEED, SEARCH_STEPS = (1.5e-4, 3e-4, 6e-4), 0, 20
CHOSEN_RATES = dict.fromkeys(ARMS, 3e-4)  # from --search: see docs/results.md


def overrides(arm: str, seed: int, rate: float) -> list[str]:
    return [f"+baseline={arm}", f"ballast.seed={seed}", f"actor_rollout_ref.actor.optim.lr={rate}"]


def summary(arm: str, seed: int, rate: float, points: list[Point], target: float) -> dict[str, Any]:
    reached, last = next((each for each in points if each.success >= target), None), points[-1]
    return {
        "arm": arm,
        "seed": seed,
        "tokens_to_target": reached and reached.tokens,
        "seconds_to_target": reached and round(reached.seconds),
        "tokens": last.tokens,
        "final_success": round(last.success, 4),
        "prefill_tokens": last.prefill_tokens,
        "episode_tokens": last.episode_tokens,
        "steps": last.step,
        "lr": rate,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", type=lambda text: text.split(","), default=list(ARMS))
    parser.add_argument("--seeds", type=lambda text: [int(each) for each in text.split(",")], default=[1, 2, 3])
    parser.add_argument("--search", action="store_true", help="try three learning rates on one short seed instead")
    parser.add_argument("--target", type=float, default=TARGET, help="a run ends when its shadow success reaches this")
    parser.add_argument("--budget", type=int, default=BUDGET_TOKENS, help="or when it has generated this many tokens")
    parser.add_argument("--steps", type=int, default=MAX_STEPS, help="or after this many steps")
    parser.add_argument("--out", type=Path, default=Path("runs/compare"))
    parser.add_argument("--json", action="store_true")
    args, extra = parser.parse_known_args()
    if unknown := [each for each in args.arms if each not in ARMS] + [each for each in extra if "=" not in each]:
        parser.error(f"{unknown[0]!r} is neither an override nor an arm: choose from {', '.join(ARMS)}")
    if args.search:
        runs = [(arm, SEARCH_SEED, rate) for arm in args.arms for rate in RATES]
    else:
        runs = [(arm, seed, CHOSEN_RATES[arm]) for seed in args.seeds for arm in args.arms]
    steps, every = (SEARCH_STEPS, SEARCH_STEPS) if args.search else (args.steps, EVERY)
    for arm, seed, rate in runs:
        folder = args.out / (f"search/{arm}_{rate}" if args.search else f"{arm}_{seed}")
        points = experiment.run(folder, [*overrides(arm, seed, rate), *extra], steps, every, args.budget, args.target)
        line = summary(arm, seed, rate, points, args.target)
        print(json.dumps(line) if args.json else "  ".join(f"{k}={v}" for k, v in line.items()), flush=True)


if __name__ == "__main__":
    main()
