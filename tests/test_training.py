"""Real runs on Ray. Starting one is slow, so each checks many things."""

import itertools
import json
import re

import pytest
import torch
from launching import FEW_TICKETS, RECIPES, SMALL, Launch, read_lines
from transformers import AutoModelForCausalLM

from verl_plugins.cli.main import main

pytestmark = pytest.mark.training

START = RECIPES / "aftersales/start_policy"
TARGET = 0.002  # so low that beta both falls and rises within six steps


@pytest.fixture(scope="module")
def legs(tmp_path_factory):
    """Three steps; then three more, with a tool added, tickets removed and one update a step."""
    folder = tmp_path_factory.mktemp("sync")
    common = (*SMALL, *FEW_TICKETS, f"ballast.kl.target={TARGET}", "actor_rollout_ref.rollout.temperature=0.7")
    common += ("actor_rollout_ref.actor.entropy_coeff=0.001", "actor_rollout_ref.actor.ppo_epochs=1")
    common += ("+variant=reference", "ballast.router.shrink_short=false")
    first = Launch(folder, "aftersales_cpu", *common, "trainer.total_training_steps=3")
    waiting = json.loads((first.run / "quarantine.json").read_text())["tasks"]
    changes = ("ballast.domain.disabled_tools=[]", "ballast.tickets.train=240", "ballast.router.explore=1")
    changes += ("actor_rollout_ref.actor.ppo_mini_batch_size=8", "ballast.router.budget=1.25")
    return first, Launch(folder, "aftersales_cpu", *common, *changes, "trainer.total_training_steps=6"), waiting


def test_there_is_no_critic_and_there_is_a_gradient(legs):
    first, *_ = legs
    assert not (first.run / "global_step_3/critic").exists()
    for step in first.steps:
        assert not {"critic/vf_loss", "critic/values/mean", "timing_s/update_critic"} & set(step)
        assert step["actor/grad_norm"] > 0


def test_routing_is_timed_without_the_wait_for_rollouts(legs):
    for step in legs[0].steps:
        assert 0 < step["timing_s/routing"] < step["timing_s/gen"] - 0.1  # the queue's poll


def test_the_rollout_engine_follows_the_trainer(legs):
    steps = legs[1].steps
    assert steps[-1]["ballast/kl"] > 1e-4  # the weights did move
    for step in steps:
        assert step["training/rollout_probs_diff_max"] < 1e-4
        assert step["ballast/tis/mean"] == pytest.approx(1, abs=1e-4) and step["ballast/tis/truncated"] == 0


def test_plain_transformers_gets_the_trained_policy_from_an_export(legs, tmp_path):
    run = legs[1].run
    assert main(["export", str(run), "--checkpoint", "6", "--out", str(tmp_path / "m")]) == 0
    exported, trained = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tmp_path / "m", START))
    tokens = torch.tensor([[5, 9, 20, 31]])
    untrained = trained.float()(tokens).logits
    trained.load_state_dict(torch.load(run / "global_step_6/actor/model_world_size_1_rank_0.pt", weights_only=False))
    torch.testing.assert_close(exported(tokens).logits, trained(tokens).logits)
    assert not torch.allclose(exported(tokens).logits, untrained)
    assert "book_repair" in (tmp_path / "m/tools.json").read_text()  # as at that step


def test_masks_are_exact(legs):
    groups = list(read_lines(legs[1].run / "trajectories.jsonl"))
    segments = [segment for group in groups for rollout in group["trajectories"] for segment in rollout["segments"]]
    assert len(groups) == 6 and len(segments) > 100
    for trained, text in segments:
        assert re.fullmatch(
            r"(?!.*<(tool|user|agent)>).*<end>" if trained else r"<(tool|user)>(?!.*<end>).*<agent>", text
        )


def test_beta_follows_its_rule_across_the_resume_and_is_the_one_in_the_loss(legs):
    steps = legs[1].steps
    factors = []
    for before, after in itertools.pairwise(steps):
        factors.append(
            1.5 if before["ballast/kl"] > 1.5 * TARGET else 1 / 1.5 if before["ballast/kl"] < TARGET / 2 else 1
        )
        assert after["ballast/beta"] == pytest.approx(before["ballast/beta"] * factors[-1])
    assert steps[0]["ballast/beta"] == 0.05 and len(set(factors)) > 1
    for step in steps[1:]:
        kl_term = step["actor/loss"] - step["actor/pg_loss"] + 0.001 * step["actor/entropy_loss"]
        assert kl_term == pytest.approx(step["ballast/beta"] * step["ballast/kl"], rel=0.02, abs=1e-7)


def test_the_logs_are_whole_and_only_routed_groups_are_paid_for_again(legs, capsys):
    _, second, _ = legs
    assert [line["step"] for line in second.lines] == list(range(7))
    for number, step in enumerate(second.steps, start=1):
        groups = [group for group in second.groups if group["step"] == number]
        trained = sum(group["tokens"] for group in groups if group["route"] == "train")
        assert step["ballast/rollout_tokens"] == sum(group["tokens"] for group in groups)
        assert step["response_length/mean"] * 4 * step["ballast/route/train"] > trained > 0
        trained_length = 4 * step["ballast/route/train"] * (step["prompt_length/mean"] + step["response_length/mean"])
        assert step["global_seqlen/mean"] == step["perf/total_num_tokens"] == pytest.approx(trained_length)
    assert main(["route", str(second.run), "--json"]) == 0
    replayed = [json.loads(line)["route"] for line in capsys.readouterr().out.splitlines()]
    assert replayed == [group["route"] for group in second.groups]


def test_a_kind_without_its_tool_costs_nothing_and_trains_once_it_is_added(legs):
    first, second, waiting = legs
    assert len(waiting) == 50 and {tuple(entry["missing_tools"]) for entry in waiting} == {("book_repair",)}
    assert not [group for group in first.groups if group["kind"] == "warranty_repair"]
    assert any(1 in group["rewards"] for group in second.groups if group["kind"] == "warranty_repair")
    assert json.loads((second.run / "quarantine.json").read_text())["tasks"] == []


def test_the_best_policy_loads_and_the_report_is_there(legs):
    _, second, _ = legs
    best = json.loads((second.run / "best/ballast.json").read_text())
    assert best["shadow_success"] == max(step.get("ballast/shadow/success", 0) for step in second.steps)
    assert moved_from_start(second.run / "best")
    assert "at step 6" in (second.run / "report.html").read_text()
    assert "under 100" in second.output


def test_failures_are_kept_and_shown_with_their_checks_and_rates(legs, capsys):
    run = legs[1].run
    assert {failure["step"] for failure in read_lines(run / "failures.jsonl")} == set(range(1, 7))
    assert main(["episodes", str(run), "--kind", "damaged_refund", "--failed", "--json"]) == 0
    shown = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert shown and all(line["reward"] < 0.9 and line["reasons"] and line["segments"] for line in shown)
    assert 0 < legs[1].steps[0]["ballast/guardrail/write_before_confirmation"] < 1
    assert "guardrail: write_" in (page := (run / "report.html").read_text()) and "shadow set, step 6" in page


def moved_from_start(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    pairs = zip(model.parameters(), AutoModelForCausalLM.from_pretrained(START).parameters(), strict=True)
    return 0 < max((after - before).abs().max() for after, before in pairs) < 0.1


def test_asynchronous_lora_with_stale_weights_and_a_plain_reward_function(tmp_path):
    run = Launch(
        tmp_path,
        "aftersales_cpu",
        *SMALL,
        *FEW_TICKETS,
        "trainer.v1.trainer_mode=colocate_async",
        "ballast.domain.target=hindered:SLOW",
        "+variant=[reward_function,kl_in_reward,dr_grpo]",
        "actor_rollout_ref.model.lora_rank=8",
        "actor_rollout_ref.actor.optim.lr=2e-3",
        "actor_rollout_ref.rollout.n=3",
        "ballast.tis.level=tool_call",
        "+fault=engine",
        "ballast.cpu.server.weight_lag=1",
        "trainer.total_training_steps=8",
    )
    first, last = run.steps[0], run.steps[-1]
    assert first["rollout_corr/k3_kl"] < 1e-8 < 1e-5 < last["rollout_corr/k3_kl"] and last["ballast/tis/ess"] < 1
    assert first["ballast/kl"] < last["ballast/kl"]  # the reference is the base model, not the adapted one
    assert last["actor/reward_kl_penalty_coeff"] == pytest.approx(last["ballast/beta"]) != first["ballast/beta"]
    assert max(step["training/off_policy/trajectory_spans/max"] for step in run.steps) > 1
    assert moved_from_start(run.run / "best")


def test_ppo_with_a_critic_on_low_precision_rollouts_while_the_router_observes(tmp_path):
    overrides = (
        "+baseline=ppo",
        "+fault=engine",
        "ballast.cpu.server.weight_bits=5",
        "trainer.total_training_steps=2",
        "ballast.router.observe_only=true",
    )
    run = Launch(tmp_path, "aftersales_cpu", *SMALL, *FEW_TICKETS, *overrides)
    for step in run.steps:
        assert step["critic/vf_loss"] > 0 and step["actor/grad_norm"] > 0 and step["ballast/trained_groups"] == 8
        assert step["rollout_corr/k3_kl"] > 1e-5
        assert step["ballast/router/untaught_rollouts"] == 4 * (8 - step["ballast/route/train"]) > 0


def test_stored_successes_are_replayed_and_only_the_best_of_a_group_trains(tmp_path):
    run = Launch(
        tmp_path,
        "aftersales_tiny",
        *SMALL,
        *FEW_TICKETS,
        *("ballast.router.replay_share=1", "ballast.router.trained_rollouts=1", "ballast.router.pick=best"),
        "ballast.router.reuse_steps=0",
        "trainer.val_before_train=false",
        "data.train_batch_size=24",
        "trainer.total_training_steps=3",
    )
    assert sum(step["ballast/replayed"] for step in run.steps) > 0
    for sample in read_lines(run.run / "trajectories.jsonl"):
        rewards = [max(g["rewards"]) for g in run.groups if (g["step"], g["task"]) == (sample["step"], sample["task"])]
        (best,) = sample["trajectories"]
        assert best["verdict"]["reward"] >= min(rewards) - 1e-6
    for step in run.steps:
        trained_length = step["prompt_length/mean"] + step["response_length/mean"]
        assert step["ballast/trained_tokens"] == pytest.approx(step["ballast/trained_groups"] * trained_length)
        assert step["critic/advantages/min"] == step["critic/advantages/max"] == 1 and step["actor/grad_norm"] > 0
        assert step["training/rollout_probs_diff_max"] < 1e-4 and step["ballast/tis/mean"] == pytest.approx(1, abs=1e-4)


def test_the_mask_guard_stops_a_run_before_its_first_update(tmp_path, capsys):
    leaky = ("data.custom_cls.path=pkg://leaky_loop", "trainer.val_before_train=false")
    run = Launch(tmp_path, "aftersales_cpu", *SMALL, *FEW_TICKETS, *leaky, succeeds=False)
    assert "tool or customer tokens" in run.output and run.steps == []
    assert json.loads((run.run / "ending.json").read_text())["cause"] == "mask"
