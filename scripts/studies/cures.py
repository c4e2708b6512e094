"""Short CPU runs of known failures, each with and without its cure. Prints a JSON line for each run.

Finished runs are not repeated. Further arguments are overrides for every run.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))

from harness.experiment import AFTERSALES, QUICK_POLL
from harness.runs import LOG, training
from verl_plugins.monitors import under
from verl_plugins.run import read_log
from verl_plugins.run.reading import open_run
from verl_plugins.trainer.config import PACKAGE

ACTOR, SHADOW = "actor_rollout_ref.actor", "ballast/shadow"
LAST_STEPS = 5
AFTERSALES_JOB = (
    "aftersales_tiny",
    *AFTERSALES,
    *("data.train_batch_size=8", f"{ACTOR}.ppo_mini_batch_size=4", f"{ACTOR}.optim.lr_scheduler_type=constant"),
    *("trainer.total_training_steps=20", "trainer.val_before_train=false", "ballast.monitors.report_every_s=1e9"),
    *("ballast.router.reuse_steps=0", "ballast.rollout.end_doomed=false"),  # so that no saving is taken for a cure
    "ballast.kl.target=0.1",  # low enough for so short a run to pass it
)
MATH = PACKAGE / "recipes/math"
NOISY_JOB = (  # verl's own config, data set and agent loop
    "ppo_trainer",
    *("+backend=cpu", "algorithm.adv_estimator=grpo", "trainer.logger=[console]"),
    *("reward.custom_reward_function.path=pkg://studies.noisy_judge", "reward.num_workers=1"),
    *(f"data.train_files={MATH}/train.parquet", f"data.val_files={MATH}/shadow.parquet"),
    *("data.train_batch_size=16", "data.max_response_length=6", "data.dataloader_num_workers=0"),
    *(f"actor_rollout_ref.model.path={MATH}/start_policy", "actor_rollout_ref.rollout.tensor_model_parallel_size=1"),
    *("actor_rollout_ref.rollout.n=8", "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=128"),
    *(f"{ACTOR}.ppo_mini_batch_size=8", f"{ACTOR}.ppo_micro_batch_size_per_gpu=64", f"{ACTOR}.optim.lr=3e-4"),
    *("actor_rollout_ref.rollout.val_kwargs.do_sample=true", "actor_rollout_ref.rollout.val_kwargs.temperature=1"),
    *("trainer.total_training_steps=30", "trainer.test_freq=30", "trainer.val_before_train=true"),
)
HIGH_RATE = (f"{ACTOR}.optim.lr=4.5e-4", "trainer.total_training_steps=30")
STALE = ("+fault=engine", "ballast.cpu.server.weight_lag=6")
GULLIBLE = ("verifier._target_=studies.gullible.Gullible", "+verifier@ballast.shadow.verifier=state")
RUNS = {
    "defaults": AFTERSALES_JOB,
    "no_router": (*AFTERSALES_JOB, "ballast.router.enable=false"),
    "high_rate": (*AFTERSALES_JOB, *HIGH_RATE),
    "high_rate_fixed_beta": (*AFTERSALES_JOB, *HIGH_RATE, "ballast.kl.adaptive=false"),
    "stale": (*AFTERSALES_JOB, *STALE),
    "stale_no_weights": (*AFTERSALES_JOB, *STALE, "ballast.tis.enable=false"),
    "gullible": (*AFTERSALES_JOB, *GULLIBLE),
    "noisy_stock": (*NOISY_JOB, *QUICK_POLL),
    "noisy_ballast": (*NOISY_JOB, "+plugin=ballast"),
    "noisy_sampled": (*NOISY_JOB, "+plugin=ballast", "ballast.router.trained_rollouts=2"),
}


def launch(folder: Path, job: list[str], log: str) -> list[dict[str, Any]]:
    """The metrics that one launch logged. verl starts its file anew at each."""
    path, done = folder / f"{log}.jsonl", folder / f"{log}.done"
    if not done.exists():
        recipe, *overrides = job
        environment = {"VERL_FILE_LOGGER_PATH": str(path)}
        with training(folder, recipe, [*overrides, "trainer.logger=[file]"], environment) as launcher:
            if launcher.wait():
                raise SystemExit(f"the run failed: see {folder / LOG}")
        done.touch()
    return [row["data"] for row in read_log(path)]


def noisy_figures(folder: Path, job: list[str]) -> dict[str, object]:
    steps = launch(folder, job, "training")
    return {"carry_before": steps[0]["val-core/carry/acc/mean@1"], "carry": steps[-1]["val-core/carry/acc/mean@1"]}


def aftersales_figures(folder: Path, job: list[str]) -> dict[str, object]:
    last = launch(folder, job, "training")[-1]
    figures: dict[str, object] = {}
    if STALE[0] in job:  # the run's own evaluation samples from the stale weights too, and a resumed engine has none
        figures["success_of_stale_weights"] = last[f"{SHADOW}/success"]
        last = launch(folder, [*job, "trainer.val_only=true"], "evaluation")[-1]
    transfers = under(last, f"{SHADOW}/transfer_rate")
    del transfers["needs_human"]
    figures["success"] = last[f"{SHADOW}/success"]
    figures["needless_transfers"] = fmean(transfers.values())
    figures["gap"] = last.get(f"{SHADOW}/gap")
    late = [line["data"] for line in read_log(folder / "metrics.jsonl")][-LAST_STEPS:]
    for name in ("ballast/kl", "ballast/beta", "rollout_corr/k3_kl"):
        figures[name] = fmean(step[name] for step in late if name in step)
    return figures | {"findings": [finding.check for finding in open_run(folder).findings()]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=lambda text: text.split(","), default=list(RUNS))
    parser.add_argument("--seeds", type=lambda text: text.split(","), default=["1", "2", "3"])
    parser.add_argument("--out", type=Path, default=Path("runs/cures"))
    args, overrides = parser.parse_known_args()
    if unknown := set(args.runs) - RUNS.keys():
        parser.error(f"there is no run {min(unknown)!r}: choose from {', '.join(RUNS)}")
    for seed in args.seeds:
        for name in args.runs:
            job = [*RUNS[name], f"++ballast.seed={seed}", f"data.seed={seed}", f"actor_rollout_ref.rollout.seed={seed}"]
            measure = noisy_figures if name.startswith("noisy") else aftersales_figures
            figures = measure(args.out.absolute() / f"{name}_{seed}", [*job, *overrides])
            rounded = {key: round(value, 4) if isinstance(value, float) else value for key, value in figures.items()}
            print(json.dumps({"run": name, "seed": int(seed), **rounded}), flush=True)


if __name__ == "__main__":
    main()
