"""A long CPU run in which a tenth of the episodes hang, raise or score NaN: it must count them, learn, and not grow."""

import argparse
import sys
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[1]))

from drills import flaky
from harness.runs import Training, groups_of, steps_of
from verl_plugins.run.logs import METRICS, read_log

ACTORS = ("TaskRunner", "TransferQueueController", "SimpleStorageUnit", "BundlingWorker")  # the first is the driver
MAX_GROWTH = 1.03
OVERRIDES = (
    *flaky.OVERRIDES,
    "data.train_batch_size=4",
    "actor_rollout_ref.actor.ppo_mini_batch_size=4",
    "actor_rollout_ref.actor.optim.lr=1.5e-4",
    "ballast.router.budget=2",
    "ballast.tickets.train=1600",
    "ballast.tickets.shadow=160",
    "ballast.shadow.every=100",
    "trainer.save_freq=50",
)


def run_and_measure(run: Path, steps: int) -> dict[str, list[tuple[int, float]]]:
    """Each actor's resident megabytes, by step."""
    memory = defaultdict(list)
    with Training(run, (*OVERRIDES, f"trainer.total_training_steps={steps}")) as training:
        for step in range(5, steps, 5):
            training.wait_until(lambda step=step: training.step() >= step, every_s=2)  # type: ignore[misc]
            for name in ACTORS:
                memory[name].append((step, sum(each.memory_info().rss for each in training.actors(name)) / 1e6))
        training.finish()
    return memory


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/fault_soak"))
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists, and memory is measured within one launch: remove it, or set --out")
    memory, steps, groups = run_and_measure(args.out, args.steps), steps_of(args.out), groups_of(args.out)
    counted, rollouts = (sum(step[f"ballast/{name}"] for step in steps) for name in ("unscorable", "rollouts"))
    causes = Counter(error for group in groups for error in group.get("errors", ()))
    shadow = [row["data"].get("ballast/shadow/success") for row in read_log(args.out / METRICS)]
    found = {
        f"{len(steps)} steps": len(steps) == args.steps,
        f"{counted:.0f} of {rollouts:.0f} rollouts unscorable; groups by cause: {dict(causes)}": (
            0.08 < counted / rollouts < 0.12 and counted == sum(group["rewards"].count(None) for group in groups)
        ),
        f"shadow success {shadow[0]:.0%} to {shadow[-1]:.0%}": shadow[-1] > shadow[0] + 0.2,
    }
    memory["rows in the queue"] = [(number, step["ballast/queued_rows"]) for number, step in enumerate(steps, 1)]
    for name, samples in memory.items():
        # The second sixth against the last: the first is warm-up.
        early, late = (median(size for step, size in samples if 6 * step // args.steps == sixth) for sixth in (1, 5))
        limit = early * MAX_GROWTH if name in ACTORS else max(size for step, size in samples if step < args.steps / 3)
        found[f"{name}: {early:.0f} early, {late:.0f} late{' (MB)' * (name in ACTORS)}"] = 0 < late <= limit
    for claim, holds in found.items():
        print("ok    " if holds else "FAILED", claim)
    return int(not all(found.values()))


if __name__ == "__main__":
    sys.exit(main())
