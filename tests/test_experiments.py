"""The comparison's measures."""

import json

import pytest
from compare import ARMS, TASKS, Tuning, summary, tuned

from harness import experiment
from harness.experiment import Budget, Point


def test_a_run_that_misses_the_target_has_no_cost_to_it():
    points = [Point(10, 1000, 100, 3.0, 0.5, {}), Point(20, 3000, 300, 7.0, 0.8, {})]
    missed, met = (summary("grpo", 1, Tuning(1e-4, 3), points, target) for target in (0.85, 0.5))
    assert (missed["tokens_to_target"], missed["seconds_to_target"], missed["tokens"]) == (None, None, 300)
    assert (met["tokens_to_target"], met["seconds_to_target"], met["final_success"]) == (100, 3, 0.8)
    assert (missed["compute_to_target"], met["compute_to_target"], met["compute"]) == (None, 1000, 3000)


def test_compute_counts_every_pass_that_ran():
    stock = {"prompt_length/mean": 6, "response_length/mean": 4, "timing_s/old_log_prob": 1, "timing_s/update_actor": 1}
    assert experiment.compute_of(stock, rows=10, epochs=2) == 100 * (1 + 1 + 2 * 3)
    routed = stock | {"ballast/episode_tokens": 300, "ballast/trained_tokens": 50, "timing_s/ref": 1}
    assert experiment.compute_of(routed, rows=10, epochs=1) == 300 + 50 * (2 + 3)
    assert experiment.compute_of(routed | {"ballast/reused_tokens": 20}, rows=10, epochs=1) == 300 + 70 * (2 + 3)


@pytest.mark.parametrize(("arm", "epochs"), [("ballast", 2), ("no_reuse", 6), ("dapo", 6), ("grpo", 6)])
def test_every_arm_gives_a_group_the_same_number_of_passes(arm, epochs):
    assert f"actor_rollout_ref.actor.ppo_epochs={epochs}" in tuned(TASKS["aftersales"], ARMS[arm], Tuning(1e-4, 6))


@pytest.mark.training
def test_a_baseline_is_metered_and_the_pools_learn_from_its_rewards(tmp_path):
    overrides = ("+baseline=pools", "ballast.tickets.train=400", "actor_rollout_ref.rollout.n=4")
    (point,) = experiment.run(tmp_path, overrides, Budget(steps=2), every=2)
    steps = [experiment.logged_steps(tmp_path)[step] for step in (1, 2)]
    assert 0.1 < point.success < 0.4 and point.compute > 5 * point.tokens > 0
    assert 2 * 64 * 5 < point.tokens < sum(64 * step["response_length/mean"] for step in steps)
    assert all(step["ballast/rollouts"] == 64 and "ballast/tis/mean" not in step for step in steps)
    (pools,) = json.loads((tmp_path / "global_step_2/ballast/state.json").read_text())["parts"].values()
    assert 0 < list(pools["weights"].values()).count(0.2) <= 32

    assert experiment.run(tmp_path, overrides, Budget(steps=50, tokens=point.tokens), every=2) == [point]
    assert experiment.run(tmp_path, overrides, Budget(steps=50, tokens=point.tokens - 1), every=2) == []
    assert max(experiment.logged_steps(tmp_path)) < 50
