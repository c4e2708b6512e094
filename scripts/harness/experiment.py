"""One metered training run of an experiment. Ballast's trainer and verl's own are measured by the same means."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from statistics import fmean

from harness.runs import LOG, SCRIPTS, training
from verl_plugins.files import write_whole
from verl_plugins.recipes.aftersales.tickets import KINDS
from verl_plugins.routing import reaches
from verl_plugins.run import read_log
from verl_plugins.run.logs import ENDING
from verl_plugins.trainer.recipe import load_recipe

METER = "meter.jsonl"
DUMPS = "shadow"
RESULT = "curve.json"
COMMON = ("ballast.monitors.report_every_s=1e9", "trainer.logger=[file]", "trainer.val_before_train=false")
RUNNABLE = ",".join(kind for kind in KINDS if kind != "warranty_repair")
AFTERSALES = (f"ballast.tickets.kinds=[{RUNNABLE}]", "ballast.tickets.shadow=400")
QUICK_POLL = (
    f"trainer.v1.sampler.custom_sampler.path={SCRIPTS}/harness/quick_buffer.py",
    "trainer.v1.sampler.custom_sampler.name=QuickBuffer",
)


@dataclass(frozen=True)
class Point:
    """A shadow evaluation, and what training had cost by then. Start-up, saves and evaluations are in no figure."""

    step: int
    compute: int
    tokens: int  # generated
    seconds: float
    success: float
    kinds: dict[str, float]


@dataclass(frozen=True)
class Budget:
    """A run stops at whichever of these it reaches first."""

    steps: int
    tokens: float = math.inf  # generated, in discarded episodes too
    compute: float = math.inf

    def covers(self, point: Point) -> bool:
        return point.step <= self.steps and point.tokens <= self.tokens and point.compute <= self.compute


def compute_of(step: Mapping[str, float], rows: int, epochs: int) -> float:
    """Every token of every episode counts, shared or not: once when sampled, once a scoring pass, thrice an update."""
    if "ballast/episode_tokens" in step:
        sampled, trained = step["ballast/episode_tokens"], step["ballast/trained_tokens"]
        trained += step.get("ballast/reused_tokens", 0)
    else:
        sampled = trained = rows * (step["prompt_length/mean"] + step["response_length/mean"])
    passes = (
        ("timing_s/old_log_prob" in step) + ("timing_s/ref" in step) + 3 * epochs * ("timing_s/update_actor" in step)
    )
    return sampled + passes * trained


def seconds_of(step: Mapping[str, float]) -> float:
    """Leaves out the save, since arms save at different intervals."""
    return step["timing_s/step"] - step.get("timing_s/save_checkpoint", 0)


def run(
    folder: Path, overrides: Iterable[str], budget: Budget, every: int, recipe: str = "aftersales_cpu"
) -> list[Point]:
    """Trains until the budget is spent, and returns the evaluations within it. An interrupted run resumes."""
    folder = folder.absolute()
    task = AFTERSALES if recipe.startswith("aftersales") else ()
    plan = [*COMMON, *task, f"ballast.shadow.every={every}", *overrides]
    composed = load_recipe(recipe, plan, with_verl=True)
    section = composed.config.actor_rollout_ref
    rows = composed.config.data.train_batch_size * section.rollout.n
    record = {"overrides": plan, "rows": rows, "epochs": section.actor.ppo_epochs}
    record["success"] = composed.settings.scoring.success
    if (folder / RESULT).exists() and json.loads((folder / RESULT).read_text()) != record:
        raise SystemExit(f"{folder} was run with other settings: remove it, or set --out")
    write_whole(folder / RESULT, [json.dumps(record)])

    def has_ended() -> bool:
        steps = logged_steps(folder)
        compute = sum(compute_of(step, rows, record["epochs"]) for step in steps.values())
        generated = generated_tokens(folder)
        tokens = sum(generated.get(step, 0) for step in steps)
        took_every_step = any(point.step >= budget.steps for point in curve(folder))
        return tokens >= budget.tokens or compute >= budget.compute or took_every_step or (folder / ENDING).exists()

    if not has_ended():
        # A shorter run is the start of a whole one.
        length = max(budget.steps, composed.config.trainer.total_training_steps)
        plan += [f"trainer.total_training_steps={length}", f"trainer.save_freq={every}"]
        plan += [f"ballast.cpu.meter={folder / METER}", f"trainer.validation_data_dir={folder / DUMPS}"]
        plan += [] if composed.settings.enable else QUICK_POLL
        log = {"VERL_FILE_LOGGER_PATH": str(folder / f"launch_{time.time():.0f}.jsonl")}  # verl starts this file anew
        with training(folder, recipe, plan, log) as launcher:
            while launcher.poll() is None and not has_ended():
                time.sleep(2)
            time.sleep(1)  # for the checkpoint's commit
    if not has_ended():
        raise SystemExit(f"the run failed: see {folder / LOG}")
    return list(filter(budget.covers, curve(folder)))


def logged_steps(folder: Path) -> dict[int, dict[str, float]]:
    """A step that was run again after a resume counts once."""
    rows = (row for launch in sorted(folder.glob("launch_*.jsonl")) for row in read_log(launch))
    return {row["step"]: row["data"] for row in rows if row["step"]}


def generated_tokens(folder: Path) -> dict[int, int]:
    return {row["step"]: row["generated"] for row in read_log(folder / METER) if row["generated"]}


def curve(folder: Path) -> Iterator[Point]:
    record = json.loads((folder / RESULT).read_text())
    metered = generated_tokens(folder)
    compute, tokens, seconds = 0.0, 0, 0.0
    for step, data in sorted(logged_steps(folder).items()):
        compute += compute_of(data, record["rows"], record["epochs"])
        tokens += metered.get(step, 0)
        seconds += seconds_of(data)
        dump = folder / DUMPS / f"{step}.jsonl"
        if "timing_s/testing" in data and dump.exists() and time.time() > dump.stat().st_mtime + 0.5:  # it is whole
            solved = _solved(dump, dump.stat().st_mtime, record["success"])
            kinds = {kind: round(fmean(results), 3) for kind, results in sorted(solved.items())}
            yield Point(step, round(compute), tokens, seconds, fmean(chain(*solved.values())), kinds)


@cache
def _solved(dump: Path, version: float, success: float) -> dict[str, list[bool]]:
    solved = defaultdict(list)
    for row in read_log(dump):
        solved[json.loads(row["gts"])["kind"]].append(reaches(row["score"], success))
    return solved
