"""One metered training run of an experiment. Ballast's trainer and verl's own are measured by the same means."""

import json
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from harness.runs import Training
from verl_plugins.files import write_whole
from verl_plugins.recipes.aftersales.tickets import KINDS
from verl_plugins.run.logs import ENDING, read_log

SUCCESS, SHADOW_TICKETS = 0.9, 400
RECIPE_STEPS = 100  # a shorter run is the start of a whole one, with the same learning-rate schedule
METER, DUMPS, RESULT = "meter.jsonl", "shadow", "curve.json"
RUNNABLE = [kind for kind in KINDS if kind != "warranty_repair"]
COMMON = (
    f"ballast.tickets.kinds=[{','.join(RUNNABLE)}]",
    f"ballast.tickets.shadow={SHADOW_TICKETS}",
    "ballast.monitors.report_every_s=1e9",
    "trainer.logger=[file]",
    "trainer.val_before_train=false",
)


@dataclass(frozen=True)
class Point:
    """A shadow evaluation, and what training had cost by then. Start-up and evaluations are in no figure."""

    step: int
    tokens: int
    prefill_tokens: int
    episode_tokens: int  # what the same episodes would have cost with no turn shared
    seconds: float
    success: float


def run(folder: Path, overrides: Iterable[str], steps: int, every: int, budget: float, target: float) -> list[Point]:
    """Trains until an evaluation reaches the target or passes the budget. An interrupted run resumes."""
    folder = folder.absolute()
    plan = [*COMMON, f"ballast.shadow.every={every}", *overrides]
    if (folder / RESULT).exists() and json.loads((folder / RESULT).read_text())["overrides"] != plan:
        raise SystemExit(f"{folder} was run with other settings: remove it, or set --out")

    def is_last(point: Point) -> bool:
        return point.success >= target or point.tokens >= budget or point.step >= steps

    def has_ended() -> bool:
        return any(map(is_last, curve(folder))) or (folder / ENDING).exists()

    if not has_ended():
        _record(folder, plan)
        length = f"trainer.total_training_steps={max(steps, RECIPE_STEPS)}"
        _train(folder, [*plan, length, f"trainer.save_freq={every}"], has_ended)
    if not (has_ended() and (points := curve(folder))):
        raise SystemExit(f"the run failed: see {folder / 'train.log'}")
    _record(folder, plan)
    return points[: next((number for number, each in enumerate(points, 1) if is_last(each)), None)]


def _train(folder: Path, overrides: list[str], has_ended: Callable[[], bool]) -> None:
    files = [f"ballast.cpu.meter={folder / METER}", f"trainer.validation_data_dir={folder / DUMPS}"]
    log = {"VERL_FILE_LOGGER_PATH": str(folder / f"launch_{time.time():.0f}.jsonl")}  # verl starts this file anew
    with Training(folder, [*overrides, *files], log, warm=True) as training:
        while training.launcher.poll() is None and not has_ended():
            time.sleep(2)
        time.sleep(1)  # for the checkpoint's commit


def _record(folder: Path, plan: list[str]) -> None:
    write_whole(folder / RESULT, [json.dumps({"overrides": plan, "points": [asdict(each) for each in curve(folder)]})])


def logged_steps(folder: Path) -> dict[int, dict[str, Any]]:
    """A step that was run again after a resume counts once."""
    rows = (row for launch in sorted(folder.glob("launch_*.jsonl")) for row in read_log(launch))
    return {row["step"]: row["data"] for row in rows if row["step"]}


def curve(folder: Path) -> list[Point]:
    metered = {row["step"]: row for row in read_log(folder / METER) if row["generated"]}
    points, tokens, prefill, shared, seconds = [], 0, 0, 0, 0.0
    for step, data in sorted(logged_steps(folder).items()):
        tokens += metered.get(step, {}).get("generated", 0)
        prefill += metered.get(step, {}).get("prefill", 0)
        shared += data.get("ballast/shared_tokens", 0)
        seconds += data["timing_s/step"] - data.get("timing_s/save_checkpoint", 0)
        scores = [row["score"] for row in read_log(folder / DUMPS / f"{step}.jsonl")]
        if "timing_s/testing" in data and len(scores) == SHADOW_TICKETS * len(RUNNABLE) // len(KINDS):
            points.append(Point(step, tokens, prefill, tokens + shared, seconds, fmean(s >= SUCCESS for s in scores)))
    return points
