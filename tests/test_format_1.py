"""What releases stored, and the names that their docs show, still work. `format_1/README.md` says how it was made."""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer
import yaml
from launching import Launch, read_lines
from omegaconf import OmegaConf

from verl_plugins.cli.main import app, main
from verl_plugins.run.reading import read_settings
from verl_plugins.trainer.config import PACKAGE
from verl_plugins.trainer.recipe import load_recipe

STORED = Path(__file__).with_name("format_1")
NAMES = yaml.safe_load((STORED / "names.yaml").read_text())
MODEL = "run/global_step_2/actor/huggingface"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("module", NAMES["imports"])
def test_documented_names_stay_where_they_are(module):
    assert [name for name in NAMES["imports"][module] if not hasattr(importlib.import_module(module), name)] == []


def test_config_keys_files_and_flags_are_still_there():
    config = load_recipe("agent").config.ballast
    assert [key for key in NAMES["settings"] if OmegaConf.select(config, key, default=...) is ...] == []
    assert [name for name in NAMES["configs"] if not (PACKAGE / "conf" / f"{name}.yaml").exists()] == []
    commands = typer.main.get_command(app).commands
    for command, flags in NAMES["flags"].items():
        assert set(flags) <= {flag for parameter in commands[command].params for flag in parameter.opts}


@pytest.fixture
def printed(capsys):
    def run(*arguments, status=0):
        assert main([*arguments, "--json"]) == status
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.mark.parametrize(("folder", "step", "findings"), [(".", 2, []), ("5afcf91", 3, ["stuck"])])
def test_the_commands_read_a_stored_run(stored, monkeypatch, printed, folder, step, findings):
    monkeypatch.chdir(stored / folder)
    (diagnosis,) = printed("doctor", "run", status=len(findings))
    assert [finding["check"] for finding in diagnosis["findings"]] == findings
    logged = [group["route"] for group in read_lines(Path("run/groups.jsonl"))]
    assert [line["route"] for line in printed("route", "run")] == logged and "train" in logged
    assert len(printed("quarantine", "run")[0]["tasks"]) == 3
    (report,) = printed("eval", "run", "--recipe", "aftersales_cpu", "--tickets", "tickets.jsonl", "-k", "1")
    assert report["tickets"] == 21 and report["reward"] > 0
    printed("report", "run")
    assert f"at step {step}" in Path("run/report.html").read_text()


def test_the_last_releases_failures_best_policy_and_evaluation_open_whole(stored, monkeypatch, printed):
    monkeypatch.chdir(stored / "5afcf91")
    failures = read_lines(Path("run/failures.jsonl"))
    shown = printed("episodes", "run", "--failed", "--count", "1000")
    assert failures and all(any(line["segments"] == failure["segments"] for line in shown) for failure in failures)
    assert printed("export", "run", "--out", "model")[0]["step"] == 3

    saved = read_lines(Path("evaluation.jsonl"))
    solved = sum(line["success"] for line in saved) / len(saved)
    assert len(printed("episodes", "evaluation.jsonl", "--count", "1000")) == len(saved) == 21
    (comparison,) = printed("compare", "evaluation.jsonl", "evaluation.jsonl")
    assert (comparison["tickets"], comparison["a"]) == (21, pytest.approx(solved))
    again = ("eval", "run", "--recipe", "aftersales_cpu", "--tickets", "tickets.jsonl", "--save", "evaluation.jsonl")
    printed(*again, "-k", "2")
    continued = read_lines(Path("evaluation.jsonl"))
    assert [line["messages"] for line in continued[:21]] == [line["messages"] for line in saved]
    assert len(continued) == 42


@pytest.mark.training
def test_the_last_releases_run_resumes_with_its_history_its_method_and_its_stored_successes(stored):
    folder = stored / "5afcf91"
    before = json.loads((folder / "run/global_step_3/ballast/state.json").read_text())
    given = ("actor_rollout_ref.model.path=run/best", "data.train_files=tickets.jsonl", "ballast.tickets.shadow=8")
    sizes = ("data.train_batch_size=8", "actor_rollout_ref.actor.ppo_mini_batch_size=4")
    run = Launch(folder, "aftersales_cpu", *given, *sizes, "trainer.total_training_steps=4")
    assert [line["step"] for line in run.lines] == [0, 1, 2, 3, 4]
    assert run.steps[3]["ballast/beta"] == before["beta"]["beta"] and '"grpo" -> "best_rollout"' in run.output
    for name in ("groups.jsonl", "failures.jsonl", "trajectories.jsonl"):
        assert (run.run / name).read_text().startswith((STORED / "5afcf91/run" / name).read_text())
    assert list(run.run.glob("abandoned/*/global_step_4/ballast/state.json"))  # the rolled-back step is not lost

    kept = before["parts"]["replay RareSuccesses"]["kept"]
    replayed = [group for group in run.groups if group["step"] == 4 and len(group["rewards"]) == 3]
    assert replayed and all(group["task"] in kept[group["kind"]] for group in replayed)


@pytest.mark.training
def test_a_stored_run_resumes(stored):
    state, groups = json.loads((stored / "run/global_step_2/ballast/state.json").read_text()), "run/groups.jsonl"
    sizes = ("data.train_batch_size=4", "actor_rollout_ref.actor.ppo_mini_batch_size=4", "ballast.tickets.shadow=8")
    given = (f"actor_rollout_ref.model.path={MODEL}", "data.train_files=tickets.jsonl")
    run = Launch(stored, "aftersales_cpu", *sizes, *given, "trainer.total_training_steps=3")
    assert [line["step"] for line in run.lines] == [0, 1, 2, 3] and run.steps[2]["ballast/beta"] == state["beta"][
        "beta"
    ]
    assert (stored / groups).read_text().startswith((STORED / groups).read_text())
    resumed = json.loads((run.run / "global_step_3/ballast/state.json").read_text())
    assert resumed["groups_seen"] == len(run.groups) > state["groups_seen"] > 0
    assert read_settings(run.run).advantage.favour_hard == 0.5 and "changed ballast.advantage.favour_hard" in run.output


@pytest.mark.parametrize(
    ("overrides", "estimator", "replay_share"),
    [
        ([], "best_rollout", 0.25),
        (["ballast.router.trained_rollouts=null", "ballast.router.replay_share=0"], "grpo", 0),
        (["trainer.resume_mode=disable"], "grpo", 0),
        (["trainer.default_local_dir=other"], "grpo", 0),
        (
            [
                "trainer.default_local_dir=b",
                "trainer.resume_mode=resume_path",
                "trainer.resume_from_path=run/global_step_2",
            ],
            "best_rollout",
            0.25,
        ),
    ],
)
def test_a_run_that_began_on_the_best_rollout_resumes_on_it_unless_told_otherwise(
    stored, capsys, overrides, estimator, replay_share
):
    shutil.copy(stored / "5afcf91/run/settings.json", stored / "run/settings.json")
    assert main(["plan", "--config-name=aftersales_tiny", "trainer.default_local_dir=run", *overrides, "--json"]) == 0
    after = {key: change[1] for key, change in json.loads(capsys.readouterr().out)["changed"].items()}
    assert after.get("algorithm.adv_estimator", "grpo") == estimator
    assert after.get("ballast.router.replay_share", 0) == replay_share
    is_new_run = overrides in (["trainer.resume_mode=disable"], ["trainer.default_local_dir=other"])
    assert after.get("ballast.router.reuse_steps", 2) == (2 if is_new_run else 0)
    assert after.get("ballast.kl.target", 0.3) == (0.3 if is_new_run else 0.1)


def test_a_resumed_run_does_not_take_on_a_recipes_new_settings(stored, capsys):
    shutil.copy(stored / "5afcf91/run/settings.json", stored / "run/settings.json")
    assert main(["plan", "--config-name=aftersales_cpu", "trainer.default_local_dir=run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["changed"]["ballast.router.needs_success"] == ["always", False]


def test_stored_settings_open_under_todays_keys(stored):
    path = stored / "run/settings.json"
    document = json.loads(path.read_text())
    document["ballast"]["tau"]["data_dir"] = "here"
    document["ballast"]["cpu"]["weight_lag"] = 2
    path.write_text(json.dumps(document))
    settings = read_settings(path.parent)
    assert (settings.router.failure_weight, settings.router.priority_exponent) == (0.4, 2)
    assert settings.rollout.max_wasted_calls == 2 and settings.cpu.server["weight_lag"] == 2
    assert settings.domain.options == {"data_dir": "here"}


@pytest.mark.training
def test_a_run_that_the_first_pools_trainer_began_keeps_its_weights(stored):
    checkpoint = stored / "run/global_step_2"
    shutil.rmtree(checkpoint / "ballast")
    for file in (stored / "run").glob("*.json*"):  # verl's own trainer wrote none of these
        file.unlink()
    np.save(checkpoint / "difficulty_pools.npy", np.full(24, 0.5))
    sizes = ("data.train_batch_size=4", "actor_rollout_ref.actor.ppo_mini_batch_size=4", "ballast.tickets.shadow=8")
    given = (f"actor_rollout_ref.model.path={MODEL}", "data.train_files=tickets.jsonl", "+baseline=pools")
    run = Launch(stored, "aftersales_cpu", *sizes, *given, "trainer.total_training_steps=3")
    (sampler,) = json.loads((run.run / "global_step_3/ballast/state.json").read_text())["parts"].values()
    assert len(run.groups) == 4 and list(sampler["weights"].values()).count(0.5) == 20
