"""Stops a real CPU run by the death of an actor, a signal or a full disk: it must end soon, say why, and clean up."""

import argparse
import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1]))

from harness.runs import SMALL, Training, steps_of, train
from verl_plugins.run import checkpoints

OVERRIDES = (*SMALL, "trainer.val_before_train=false", "trainer.save_freq=1")
EXIT_WITHIN_S = 90
FILLER, MAX_DISK_BYTES, ROOM_LEFT_BYTES = "filler", 256 << 20, 3 << 20


class Stop(NamedTuple):
    cause: Callable[[Training], object]
    says: str = ""
    overrides: tuple[str, ...] = ()
    clean_within_s: float = 20


def killing(actor: str) -> Callable[[Training], object]:
    return lambda training: training.actors(actor)[0].kill()


def fill_disk(training: Training) -> None:
    """Leaves room for the logs and half a checkpoint."""
    room = shutil.disk_usage(training.folder).free - ROOM_LEFT_BYTES
    (training.folder / FILLER).write_bytes(bytes(room))


STOPS = {
    "rollout_worker": Stop(killing("BundlingWorker"), "a rollout worker died"),
    "rollout_engine": Stop(killing("LocalServer"), "a rollout engine died"),
    "reward_worker": Stop(killing("RewardLoopWorker"), "a reward worker died", ("+variant=reward_function",)),
    "queue": Stop(killing("SimpleStorageUnit"), "the trajectory queue died"),
    "training_worker": Stop(killing("WorkerDict"), "ActorDiedError"),
    "ctrl_c": Stop(lambda training: os.killpg(training.launcher.pid, signal.SIGINT)),
    "sigterm": Stop(lambda training: training.launcher.terminate()),
    # Ray's two agents wait for their cluster to come back before they end.
    "launcher_killed": Stop(lambda training: training.launcher.kill(), clean_within_s=120),
    "full_disk": Stop(fill_disk, "disk_full: the disk of"),
}


def provoke(run: Path, stop: Stop, log: Path, overrides: Iterable[str] = (), after: int = 1) -> tuple[float, list[str]]:
    """The seconds until the last process has ended, and what went wrong."""
    with Training(run, (*OVERRIDES, *stop.overrides, *overrides), log=log) as training:
        training.wait_until(lambda: (run / f"global_step_{after}" / checkpoints.STATE).exists())
        training.processes()
        stop.cause(training)
        started = time.monotonic()
        status = training.launcher.wait(EXIT_WITHIN_S)
        seconds = time.monotonic() - started
        while (stray := training.processes()) and time.monotonic() < started + seconds + stop.clean_within_s:
            time.sleep(0.5)
        right = {
            "it exited 0": status != 0,
            f"it did not say {stop.says!r}": stop.says in log.read_text(),
            f"it left {stray}": not stray,
            "no checkpoint is whole": bool(checkpoints.complete(run)),
        }
    return time.monotonic() - started, [name for name, holds in right.items() if not holds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/fault_stops"))
    parser.add_argument("--only", nargs="+", choices=list(STOPS), default=list(STOPS))
    parser.add_argument("--small-disk", type=Path, help="a scratch mount of 64 to 256 MB, which full_disk fills")
    args = parser.parse_args()
    if args.small_disk and shutil.disk_usage(args.small_disk).total > MAX_DISK_BYTES:
        parser.error(f"{args.small_disk} is too large to fill")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on an ignored one
    failed = False
    for name in args.only:
        if name == "full_disk" and not args.small_disk:
            print("full_disk: not run, for want of --small-disk")
            continue
        run, log = (args.small_disk if name == "full_disk" else args.out) / name, args.out / f"{name}.log"
        with contextlib.suppress(FileNotFoundError):
            log.unlink()
            shutil.rmtree(run)
        seconds, wrong = provoke(run, STOPS[name], log)
        if name == "full_disk":
            (run / FILLER).unlink()
            train(run, (*OVERRIDES, "trainer.total_training_steps=3"))
            resumed = "Resuming from" in (run / "train.log").read_text() and len(steps_of(run)) == 3
            wrong += [] if resumed else ["it did not resume"]
        print(f"{name}: all ended after {seconds:.0f} s: {'; '.join(wrong) or 'ok'}", flush=True)
        failed |= bool(wrong)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
