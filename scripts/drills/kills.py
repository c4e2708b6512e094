"""Kills a real CPU run with SIGKILL at ten points, resumes it each time, and compares it with an unbroken run."""

import argparse
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from harness.runs import SMALL, Training, groups_of, steps_of, train
from verl_plugins.run import checkpoints
from verl_plugins.run.logs import GROUPS, METRICS, TRAJECTORIES, read_log

STEPS = 6
# The KL target is so low that beta both falls and rises, and the interval so short that tasks come back for review.
OVERRIDES = (
    *SMALL,
    "ballast.deterministic=true",
    "actor_rollout_ref.actor.ppo_mini_batch_size=8",
    "ballast.kl.beta=0.05",
    "ballast.kl.target=0.002",
    "ballast.rollout.end_doomed=false",  # as with a user's own verifier, which the cluster test compares with this
    "ballast.router.first_interval=2",
    "ballast.shadow.every=4",
    "trainer.save_freq=2",
    f"trainer.total_training_steps={STEPS}",
)
WEIGHTS = f"global_step_{STEPS}/actor/huggingface/model.safetensors"


def logged(name: str, step: int) -> Callable[[Path], bool]:
    return lambda run: (run / name).exists() and f'{{"step": {step},'.encode() in (run / name).read_bytes()


def written(pattern: str) -> Callable[[Path], bool]:
    return lambda run: any(run.glob(pattern))


POINTS = {
    "first_rollouts": logged(METRICS, 0),
    "first_save": written("global_step_2/actor/model_*.pt"),
    "rollouts": logged(METRICS, 3),
    "update": logged(TRAJECTORIES, 3),
    "save_begun": written("global_step_4/ballast"),
    "optimizer_half_saved": written("global_step_4/actor/optim_*.pt"),
    "shadow_before_commit": written("global_step_4/data.pt"),
    "logged_before_commit": logged(METRICS, 4),
    "routed": logged(GROUPS, 5),
    "last_commit": written(f"global_step_{STEPS}/ballast/state.json"),
}


def kill_and_resume(run: Path, point: str) -> str:
    """What the kill left behind."""
    with Training(run, OVERRIDES, warm=True) as training:
        training.wait_until(lambda: (run / "settings.json").exists())
        writers = training.actors("TaskRunner") + training.actors("WorkerDict")
        training.wait_until(lambda: POINTS[point](run), every_s=0.01)
        training.kill(writers)
        whole = checkpoints.complete(run)
        unfinished = sorted(each.name for each in set(run.glob("global_step_*")) - set(whole))
        left = f"logged to step {training.step()}, whole {[each.name for each in whole]}, unfinished {unfinished}"
    train(run, OVERRIDES)
    return left


def differences(run: Path, unbroken: Path) -> list[str]:
    def column(folder: Path, name: str) -> list[float]:
        return [step[name] for step in steps_of(folder)]

    same = {
        "steps in the log": [row["step"] for row in read_log(run / METRICS)] == list(range(STEPS + 1)),
        "tasks, rewards and routes": groups_of(run) == groups_of(unbroken),
        "sampled trajectories": (run / TRAJECTORIES).read_bytes() == (unbroken / TRAJECTORIES).read_bytes(),
        "beta": column(run, "ballast/beta") == column(unbroken, "ballast/beta"),
        "final weights": (run / WEIGHTS).read_bytes() == (unbroken / WEIGHTS).read_bytes(),
        "unfinished checkpoints": set(run.glob("global_step_*")) == set(checkpoints.complete(run)),
    }
    return [name for name, holds in same.items() if not holds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/fault_kills"))
    parser.add_argument("--only", nargs="+", choices=list(POINTS), default=list(POINTS))
    args = parser.parse_args()
    train(args.out / "unbroken", OVERRIDES)
    failed = False
    for point in args.only:
        run, left = args.out / point, "resumed earlier"
        if not (run / "done").exists():
            shutil.rmtree(run, ignore_errors=True)
            left = kill_and_resume(run, point)
        wrong = differences(run, args.out / "unbroken")
        print(f"{point}: {left}: {'DIFFERS in ' + '; '.join(wrong) if wrong else 'the same as unbroken'}", flush=True)
        failed |= bool(wrong)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
