"""Learns an agent's next actions from its logs: the model as downloaded, after SFT, after GRPO, and after more SFT.

FOLDER holds conversations.jsonl and tools.json. A finished stage is not repeated, and an interrupted one resumes.
Further arguments are overrides for every stage.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from verl_plugins.evaluation import compare
from verl_plugins.files import read_jsonl, write_whole

BALLAST = (sys.executable, "-m", "verl_plugins.cli")
RECIPE = "logs_cpu"
# A fine-tuned model learns the tools from the conversations, and their list would be half of the system prompt.
NO_TOOL_LIST = "ballast.episode.tools_in=nowhere"

# Late turns cost several times as much as early ones. SFT and the test keep the recipe's limit.
EARLY_TURNS = "ballast.domain.options.max_chars=8000"


class Study:
    """Runs each stage once, and keeps what it printed and how long it took."""

    def __init__(self, out: Path, overrides: list[str]) -> None:
        self.out = out
        self.tickets = out / "tickets.jsonl"
        self._overrides = [f"ballast.tickets.file={self.tickets}", NO_TOOL_LIST, *overrides]

    def stage(self, name: str, *command: object) -> float:
        """Returns its seconds, added up over its attempts."""
        clock = self.out / f"{name}.seconds"
        seconds = float(clock.read_text()) if clock.exists() else 0.0
        done = self.out / f"{name}.out"
        if done.exists():
            return seconds
        started = time.monotonic()
        try:
            with (self.out / f"{name}.log").open("a") as log:
                printed = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=log, check=True).stdout
        finally:
            seconds += time.monotonic() - started
            clock.write_text(f"{seconds:.0f}")
        done.write_bytes(printed)
        return seconds

    def make_tickets(self, folder: Path, split_by: str) -> None:
        """Nothing is chosen on the shadow set, so it joins the test set."""
        given = ("--from", folder / "conversations.jsonl", "--tools", folder / "tools.json", "--split-by", split_by)
        self.stage("tickets", *BALLAST, "tickets", *given, "--out", self.tickets)
        held_out = (json.dumps(row) + "\n" for _, row in read_jsonl(self.tickets) if row.get("split") != "train")
        write_whole(self.out / "held_out.jsonl", held_out)

    def sft(self, name: str, *overrides: str) -> float:
        return self.stage(
            name, *BALLAST, "sft", "--recipe", RECIPE, "--out", self.out / name, *self._overrides, *overrides
        )

    def grpo(self, name: str, start: Path) -> float:
        own = (f"actor_rollout_ref.model.path={start}", f"trainer.default_local_dir={self.out / name}")
        main_ppo = (sys.executable, "-m", "verl.trainer.main_ppo", "--config-name", RECIPE)
        return self.stage(name, *main_ppo, *self._overrides, *own, EARLY_TURNS, "trainer.test_freq=-1")

    def evaluate(self, name: str, model: Path | str, seconds: float, *overrides: str, samples: int = 2) -> None:
        own = ("--tickets", self.out / "held_out.jsonl", "-k", samples, "--save", self.episodes(name), "--json")
        self.stage(f"{name}_test", *BALLAST, "eval", model, "--recipe", RECIPE, *own, *self._overrides, *overrides)
        report = json.loads((self.out / f"{name}_test.out").read_text())
        line = {"model": name, "training_minutes": round(seconds / 60), "turns": report["tickets"]}
        line |= {kind: round(figures["pass@1"], 3) for kind, figures in report["kinds"].items()}
        line |= {"all": round(report["pass@1"], 3), "reward": round(report["reward"], 3)}
        if self.episodes("sft").exists() and name not in ("downloaded", "sft"):
            interval = compare(self.episodes("sft"), self.episodes(name))["interval"]
            line["over_sft"] = [round(bound, 3) for bound in interval]
        print(json.dumps(line), flush=True)

    def episodes(self, name: str) -> Path:
        return self.out / f"{name}_episodes.jsonl"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--split-by", default="task")
    parser.add_argument("--out", type=Path, default=Path("runs/logs_study"))
    args, overrides = parser.parse_known_args()
    out = args.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    study = Study(out, overrides)
    study.make_tickets(args.folder, args.split_by)

    epoch_seconds = study.sft("sft", "ballast.sft.epochs=1")
    study.evaluate("sft", out / "sft", epoch_seconds)
    grpo_seconds = study.grpo("grpo", out / "sft")
    study.evaluate("grpo", out / "grpo", grpo_seconds)
    epochs = max(round(grpo_seconds / epoch_seconds), 1)
    more = (f"ballast.sft.base_model={out / 'sft'}", f"ballast.sft.epochs={epochs}", "ballast.sft.seed=1")
    study.evaluate("more_sft", out / "more_sft", study.sft("more_sft", *more))
    study.evaluate("downloaded", "start", 0, "ballast.episode.tools_in=signatures", samples=1)


if __name__ == "__main__":
    main()
