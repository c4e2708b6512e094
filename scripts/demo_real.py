"""Teaches SmolLM2-135M the after-sales job: demonstrations, then RL, with a test before and after.

Run it again, and it goes on where it stopped. Other arguments are Hydra overrides, for every stage.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

from harness.experiment import METER, generated_tokens, logged_steps, seconds_of
from harness.stages import Stage, StageFailed, run_stages
from verl_plugins.errors import BadInput
from verl_plugins.files import write_whole
from verl_plugins.run import checkpoints, read_log
from verl_plugins.run.logs import METRICS
from verl_plugins.trainer.config import plain
from verl_plugins.trainer.recipe import load_recipe

RECIPE = "aftersales_smollm"
BALLAST = (sys.executable, "-m", "verl_plugins.cli")
TEST_SEED = 97  # the test tickets of seeds 0 and 41 were read while the recipe was designed
BAR = r"{}[^|\r\n]*\|[^|]*\| *(\d+)/(\d+)"  # tqdm's, by its label
STEP = r"step:(\d+) - .*timing_s/step"
# Seconds on two cores without bfloat16. Only their proportions matter to the estimate of the time left.
PER_SFT_TICKET, PER_TEST_TICKET, PER_EPISODE = 2.3, 1.75, 9.0
ENOUGH = 0.97  # of Ballast's generated tokens, for a baseline
MAX_BASELINE_STEPS = 1000
LABELS = {"start": "start policy", "ballast": "Ballast", "grpo": "stock GRPO", "dapo": "DAPO's filter"}
BASELINES = ("grpo", "dapo")


class Policy(NamedTuple):
    arm: str
    repeat: int = 0  # added to the recipe's seed

    @property
    def name(self) -> str:
        return f"{self.arm}_{self.repeat}" if self.repeat else self.arm


START = Policy("start")


class Demo:
    """The stages of the demo, and the folders that they fill."""

    def __init__(self, overrides: list[str]) -> None:
        self.overrides = overrides
        self.recipe = load_recipe(RECIPE, overrides, with_verl=True)
        self.run = Path(self.recipe.config.trainer.default_local_dir).absolute()
        self.results = Path(f"{self.run}_results")

    def folder(self, policy: Policy) -> Path:
        suffix = {"start": "_sft", "ballast": ""}.get(policy.name, f"_{policy.name}")
        return Path(f"{self.run}{suffix}")

    def fine_tuning(self) -> Stage:
        command = [*BALLAST, "sft", "--recipe", RECIPE, *self.overrides, "--out", str(self.folder(START)), "--json"]
        cost = PER_SFT_TICKET * self.recipe.settings.sft.tickets
        return Stage("demonstrations", command, self.results / "sft.json", cost, BAR.format("Epoch"))

    def test(self, policy: Policy) -> Stage:
        result = self.results / f"test_{TEST_SEED}" / f"{policy.name}.json"
        overrides = [f"ballast.tickets.seed={TEST_SEED}", *self.overrides]
        command = [*BALLAST, "eval", str(self.folder(policy)), "--recipe", RECIPE, *overrides, "-k", "1", "--json"]
        command += ["--save", str(result.with_name(f"{policy.name}_episodes.jsonl"))]
        cost = PER_TEST_TICKET * self.recipe.settings.tickets.test
        tuning = plain(self.recipe.config.ray_kwargs.ray_init.runtime_env.env_vars)  # the allocator's, as in training
        return Stage(f"testing {policy.name}", command, result, cost, BAR.format("Evaluating"), environment=tuning)

    def training(self, policy: Policy) -> Stage:
        config = self.recipe.config
        folder = self.folder(policy)
        folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "verl.trainer.main_ppo", "--config-name", RECIPE, *self.overrides]
        command += [f"actor_rollout_ref.model.path='{self.folder(START)}'", f"trainer.default_local_dir='{folder}'"]
        command += [f"ballast.seed={self.recipe.settings.seed + policy.repeat}"]
        command += [f"ballast.cpu.meter='{folder / METER}'", "trainer.logger=[console,file]"]
        launches = len(list(folder.glob("launch_*.jsonl")))  # verl starts its file anew at each
        environment = {"VERL_FILE_LOGGER_PATH": str(folder / f"launch_{launches:03}.jsonl")}
        steps = config.trainer.total_training_steps
        cost = PER_EPISODE * steps * config.data.train_batch_size * config.actor_rollout_ref.rollout.n
        done = self.results / f"{policy.name}_{steps}_steps.txt"
        stage = Stage(f"training {policy.name}", command, done, cost, STEP, steps, environment)
        return self._as_baseline(stage, policy) if policy.arm in BASELINES else stage

    def curve(self, policy: Policy) -> list[dict[str, float]]:
        """`tokens` counts all that was generated up to the step, in discarded episodes too."""
        folder = self.folder(policy)
        generated = generated_tokens(folder)
        own_log = {row["step"]: row["data"] for row in read_log(folder / METRICS) if "timing_s/step" in row["data"]}
        points, tokens = [], 0
        for step, data in sorted((own_log or logged_steps(folder)).items()):  # stock verl has no log of Ballast's
            tokens += generated.get(step, 0)
            figures = {
                "trained_tokens": data.get("actor/distinct_tokens"),
                "reward": data.get("ballast/reward", data.get("critic/score/mean")),
                "kl": data.get("actor/kl_loss"),
                "seconds": seconds_of(data),
            }
            rounded = {name: round(value, 4) for name, value in figures.items() if value is not None}
            points.append({"step": step, "tokens": tokens, **rounded})
        return points

    def saved_tokens(self, policy: Policy) -> int:
        """Returns the tokens that were generated for the newest checkpoint, which is the one that is tested."""
        saved = checkpoints.complete(self.folder(policy))
        last_step = checkpoints.step_of(saved[-1]) if saved else 0
        return sum(tokens for step, tokens in generated_tokens(self.folder(policy)).items() if step <= last_step)

    def _as_baseline(self, stage: Stage, policy: Policy) -> Stage:
        """Gives it Ballast's number of passes over a group, and stops it at as many generated tokens."""
        actor = self.recipe.config.actor_rollout_ref.actor
        passes = actor.ppo_epochs * (1 + self.recipe.settings.router.reuse_steps)
        command = [*stage.command, f"+baseline={policy.arm}", f"actor_rollout_ref.actor.ppo_epochs={passes}"]
        command += [f"actor_rollout_ref.actor.entropy_coeff={actor.entropy_coeff}"]
        command += [f"trainer.total_training_steps={MAX_BASELINE_STEPS}", "trainer.save_freq=1", "trainer.test_freq=-1"]

        def share_done() -> float:
            budget = ENOUGH * self.saved_tokens(policy._replace(arm="ballast"))
            return self.saved_tokens(policy) / budget if budget else 0.0

        return replace(stage, command=command, cost=2 * stage.cost, measure=share_done)


def show(demo: Demo, policies: list[Policy], console: Console) -> None:
    reports: dict[str, list[Any]] = {}
    for policy in policies:
        report = json.loads(demo.test(policy).result.read_text()) | {"generated": demo.saved_tokens(policy)}
        reports.setdefault(policy.arm, []).append(report)
    start = reports["start"][0]
    title = f"Success on {start['tickets']} test tickets"
    if len(reports["ballast"]) > 1:
        title += f", median of {len(reports['ballast'])} seeds"
    table = Table("", *(LABELS[arm] for arm in reports), title=title)
    for kind in start["kinds"]:
        table.add_row(kind, *(f"{median(one['kinds'][kind]['pass@1'] for one in arm):.0%}" for arm in reports.values()))
    table.add_section()
    totals = (("all", "pass@1", ".0%"), ("claims what was not done", "false_reply_rate", ".0%"))
    for label, name, form in (*totals, ("tokens generated in training", "generated", ",.0f")):
        table.add_row(label, *(format(median(one[name] for one in arm), form) for arm in reports.values()))
    console.print(table)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--baseline", action="store_true", help="train stock GRPO and DAPO's filter on as many tokens")
    parser.add_argument("--repeats", type=int, default=1, help="train each from the one start with this many seeds")
    args, overrides = parser.parse_known_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    console = Console(highlight=False, markup=False, soft_wrap=True)
    arms = ("ballast", *BASELINES) if args.baseline else ("ballast",)
    trained = [Policy(arm, repeat) for repeat in range(args.repeats) for arm in arms]
    try:
        demo = Demo(overrides)
        stages = [demo.fine_tuning(), demo.test(START)]
        for policy in trained:
            stages += [demo.training(policy), demo.test(policy)]
        run_stages(stages, console)
    except (BadInput, StageFailed, OSError) as error:
        console.print(f"demo-real: {error}")
        return 2
    except KeyboardInterrupt:
        console.print("Stopped. The same command goes on from the last save.")
        return 130
    curves = {policy.name: demo.curve(policy) for policy in trained}
    write_whole(demo.results / "curves.json", [json.dumps(curves), "\n"])
    show(demo, [START, *trained], console)
    console.print(f"The run is in {demo.run}, and the figures in {demo.results}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
