"""The training step through `main_ppo`: what it computes, that it teaches, and what it does when nothing can train."""

import json

import pytest
from launching import FEW_TICKETS, SMALL, TESTS, Launch, math_job

from studies.cures import NOISY_JOB
from verl_plugins.cli.main import main

pytestmark = pytest.mark.training


def test_the_step_repeats_a_run_that_commit_5afcf91_made_with_its_own_loss_and_advantages(tmp_path):
    steps = ("trainer.total_training_steps=4", "trainer.val_before_train=false", "trainer.test_freq=-1")
    savings = "ballast.rollout={share_turns: true, end_doomed: true, max_wasted_calls: 2}"
    as_recorded = ("+variant=reference", "ballast.kl.min_beta=0.001", "actor_rollout_ref.actor.entropy_coeff=0.015")
    env = {"VERL_USE_EXTERNAL_MODULES": "old_draws"}  # read as verl is imported, so the run starts cold
    run = Launch(tmp_path, "aftersales_tiny", *SMALL, *FEW_TICKETS, *steps, savings, *as_recorded, env=env, cold=True)
    recorded = map(json.loads, (TESTS / "recorded_steps.jsonl").read_text().splitlines())
    for step, expected in zip(run.steps, recorded, strict=True):
        assert {name: step[name] for name in expected} == pytest.approx(expected, rel=0.01, abs=1e-4)


@pytest.mark.parametrize("choice", ["reuse_steps=0", "reuse_steps=2", "trained_rollouts=2"])
def test_success_rises_though_the_judge_pays_most_for_some_wrong_answers(tmp_path, choice):
    run = Launch(tmp_path, *NOISY_JOB, "+plugin=ballast", f"ballast.router.{choice}", "trainer.total_training_steps=20")
    before, after = (run.lines[place]["data"]["val-core/carry/acc/mean@1"] for place in (0, -1))
    assert after > before + 0.1
    assert all(step["critic/advantages/min"] < 0 < step["critic/advantages/max"] for step in run.steps)
    assert ('"grpo" -> "grpo_sampled"' in run.output) == (choice == "trained_rollouts=2")
    assert ("ballast/reused_groups" in run.steps[-1]) == (choice == "reuse_steps=2")


@pytest.fixture(scope="module")
def outage(tmp_path_factory):
    """One training rollout a step is scorable. So are the last 12 of 16 shadow rollouts at first, and then one."""
    job = list(math_job())
    job += ["+plugin=[verifier,monitors]", "trainer.total_training_steps=2", "trainer.save_freq=2"]
    job += ["+verifier={_target_: faulty_verifiers.ScoresOnly, calls: [0, 32]}"]
    job += [f"++ballast.shadow.verifier={{_target_: faulty_verifiers.ScoresOnly, calls: {list(range(4, 17))}}}"]
    job += ["trainer.val_before_train=true", "trainer.test_freq=2", "data.val_max_samples=16", "data.val_batch_size=4"]
    job += ["actor_rollout_ref.actor.checkpoint.save_contents=[model,optimizer,extra,hf_model]"]
    return Launch(tmp_path_factory.mktemp("outage"), *job)


def test_without_the_router_unscorable_rollouts_and_lone_survivors_never_train(outage):
    assert [(step["ballast/unscorable"], step["ballast/trained_groups"]) for step in outage.steps] == [(31, 0)] * 2
    assert not any("actor/grad_norm" in step for step in outage.steps)


def test_an_evaluation_goes_on_past_a_batch_with_nothing_scorable(outage):
    first = outage.lines[0]["data"]
    assert (first["ballast/shadow/episodes"], first["ballast/shadow/unscorable"]) == (12, 4)
    assert any(name.startswith("val-core/") for name in first)


def test_one_success_among_unscorable_rollouts_is_no_figure_and_no_best(outage):
    last = outage.steps[-1]
    assert last["ballast/shadow/unscorable"] == 15 and "15 of 16 shadow rollouts are unscorable" in outage.output
    assert "ballast/shadow/success" not in last and not (outage.run / "best").exists()


def test_a_run_without_an_update_says_so_everywhere(outage, tmp_path, capsys):
    assert "No update was made in 2 steps" in outage.output
    assert main(["doctor", str(outage.run), "--json"]) == 1
    assert [finding["check"] for finding in json.loads(capsys.readouterr().out)["findings"]] == ["no_update"]
    assert "First cause: no_update" in (outage.run / "report.html").read_text()
    assert main(["export", str(outage.run), "--out", str(tmp_path / "model")]) == 0
    assert "The start policy, unchanged" in (tmp_path / "model/README.md").read_text()
