"""The router over many steps, on simulated rewards."""

import math
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulation import Run

from verl_plugins.cli.main import main
from verl_plugins.routing import Group, Pipeline, Task
from verl_plugins.routing.samplers import DifficultyPools
from verl_plugins.run import read_log
from verl_plugins.verifiers import Verdict

REPLAY = {"replay_share": 0.25}
CHANCES = {"easy": 1.0, "middling": 0.5, "hopeless": 0.0}


def tasks(count, *kinds, **fields):
    return [Task(f"{kind}-{n}", kind, **fields) for kind in kinds for n in range(count)]


def by_kind(task, stage, step, rng):
    return float(rng.random() < CHANCES.get(task.kind, 0.5))


palettes = st.lists(
    st.sampled_from([0.0, 0.01, 0.1, 0.5, 0.95, 1.0, None, math.nan, Verdict(0.2, gave_up=True)]),
    min_size=1,
    max_size=4,
)
kinds = st.lists(
    st.tuples(st.integers(1, 25), st.sampled_from([0, 0, 1, 3]), st.booleans(), palettes), min_size=1, max_size=4
)
BEST_ROLLOUT = {"trained_rollouts": 1, "pick": "best"}
SUBSETS = (BEST_ROLLOUT, {"trained_rollouts": 2})
pipelines = st.sampled_from([None, Pipeline(1, 2), Pipeline(2.5, 3, wait_for_stale=True)])


@given(kinds, st.integers(1, 12), pipelines, st.integers(0, 99), st.sampled_from([*SUBSETS, {}]))
def test_filling_ends_no_task_is_lost_and_no_flat_group_trains(shapes, batch, pipeline, seed, trained):
    catalog = [
        Task(f"{kind}-{n}", str(kind), stages, ("tool",) * (lacking and n % 2))
        for kind, (count, stages, lacking, _) in enumerate(shapes)
        for n in range(count)
    ]
    router = {"first_interval": 2, "kind_patience": 12, "unlock_window": 4, "replay_share": 0.25, **trained}
    with tempfile.TemporaryDirectory() as folder:
        run = Run(
            Path(folder),
            catalog,
            lambda t, *a: a[-1].choice(shapes[int(t.kind)][3]),
            batch,
            pipeline,
            seed=seed,
            router=router,
        )
        for _ in range(20):
            before = len(run.source.submitted)
            run.advance()
            assert sum(not draw.replay for draw, _ in run.source.submitted[before:]) <= math.ceil(
                4 * batch * (1 + (pipeline.batches_ahead if pipeline else 0))
            )
            assert run.places() == list(range(len(catalog)))
            for group in run.groups.training:
                if not group.trained[-1].replayed:
                    assert group.std >= 0.05 - 1e-6 and not group.best_gave_up
                    rewards = [rollout.verdict.reward for rollout in group.trained]
                    assert len(rewards) == trained.get("trained_rollouts", len(group.scored))
                    assert trained != BEST_ROLLOUT or rewards == [max(group.scored)]
                if pipeline and not pipeline.wait_for_stale:
                    assert run.step - group.drawn_at < pipeline.max_staleness
            assert pipeline or not run.source.held  # nothing is left in the queue
        assert not any(task.missing_tools for _, task, _, _ in run.history)


def test_rollouts_go_to_the_kind_that_teaches_and_no_kind_starves(tmp_path):
    run = Run(tmp_path, tasks(3000, *CHANCES), by_kind, batch=32, router={"kind_patience": 10**6}).advance(40)
    late = Counter(task.kind for step, task, draw, _ in run.history if step > 20 and not draw.review)
    assert late["middling"] > 0.8 * late.total() and late["easy"] and late["hopeless"]
    assert len(run.groups.training) >= 32
    assert late.total() < 20 * 32 * 1.5  # drawing blindly would take 3.4 times the batch


def test_a_task_is_not_drawn_again_while_new_ones_train_as_often(tmp_path):
    run = Run(tmp_path, tasks(500, "sums", "words"), by_kind, batch=32, router={"min_fill": 1}).advance(20)
    drawn = [task.id for _, task, draw, _ in run.history if not draw.review]
    assert len(set(drawn)) > 0.85 * len(drawn)  # drawing at random would give 0.7


def test_tasks_that_trained_come_back_where_few_new_ones_do(tmp_path):
    def one_in_ten(task, stage, step, rng):
        return float(task.id.endswith("0") and rng.random() < 0.5)

    run = Run(tmp_path, tasks(3000, "sums"), one_in_ten, batch=32).advance(30)
    late = [decision.route for step, _, _, decision in run.history if step > 15]
    assert late.count("train") > 0.4 * len(late)


def test_a_mastered_task_is_reviewed_at_growing_intervals_and_returns_when_forgotten(tmp_path):
    def forgets(task, stage, step, rng):
        return float(rng.random() < (0.5 if task.kind == "middling" or step > 40 else 1))

    run = Run(tmp_path, tasks(1, "easy") + tasks(15, "middling"), forgets, batch=16, router={"first_interval": 4})
    seen = [(step, d.review, decision.route) for step, t, d, decision in run.advance(70).history if t.kind == "easy"]
    assert [step for step, _, _ in seen[:5]] == pytest.approx([1, 5, 13, 29, 61], abs=2)
    assert [visit[1:] for visit in seen[1:6]] == [(True, "replay")] * 3 + [(True, "train"), (False, seen[5][2])]


def test_reviews_take_at_most_a_tenth(tmp_path):
    def mostly_easy(task, stage, step, rng):
        return float(rng.random() < (0.5 if int(task.id[-1]) < 3 else 1))

    run = Run(tmp_path, tasks(2000, "mixed"), mostly_easy, batch=40, router={"first_interval": 1}).advance(20)
    assert 0 < run.metrics["ballast/reviews"] <= math.ceil(0.1 * len(run.groups.finished))


def test_a_long_kind_climbs_its_stages_to_whole_successes(tmp_path):
    def learner(task, stage, step, rng):
        return float(rng.random() < min(0.9, (step - 4 * (2 if stage is None else stage)) / 6 - 0.2))

    run = Run(tmp_path, tasks(200, "long", stages=3), learner).advance(25)
    assert list(dict.fromkeys(draw.stage for _, _, draw, _ in run.history)) == [None, 0, 1, 2]
    assert run.router.kinds[0].ever_succeeded and run.history[-1][2].stage in (None, 2)
    assert any(step > 20 and draw.stage is None and d.route == "train" for step, _, draw, d in run.history)


def fails_at_the_last_stage(task, stage, step, rng):
    return rng.choice((0.2, 0.6, 1.0) if stage in (0, 1) else (0.2, 0.6))


def test_a_failed_last_stage_is_not_imitated_and_a_run_that_it_stalls_says_so(tmp_path):
    run, trained = Run(tmp_path, tasks(200, "long", stages=3), fails_at_the_last_stage, router=BEST_ROLLOUT), set()
    while not run.ending and run.step < 200:
        trained |= {(group.stage, group.trained[0].verdict.reward) for group in run.advance().groups.training}
    assert {stage for stage, _ in trained} == {0, 1} and (0, 0.6) in trained
    assert "rewards vary, but no rollout succeeds" in run.ending.message


@pytest.mark.parametrize(("stages", "router"), [(0, BEST_ROLLOUT), (3, {"stages": False, **BEST_ROLLOUT}), (3, {})])
def test_failures_still_train_without_stages_or_in_whole_groups(tmp_path, stages, router):
    run = Run(tmp_path, tasks(200, "long", stages=stages), fails_at_the_last_stage, router=router).advance(60)
    assert run.step == 60 and any(group.stage in (None, 2) for group in run.groups.training)


@pytest.mark.parametrize(("reward", "cause"), [(0.0, "no_path"), (1.0, "mastered"), (0.4, "stalled"), (None, "outage")])
@pytest.mark.parametrize("count", [10, 5000])
def test_a_constant_verifier_ends_the_run_with_its_cause(tmp_path, reward, cause, count):
    run = Run(tmp_path, tasks(count, "any"), lambda *_: reward).advance(50)
    assert run.ending.cause == cause and run.step <= 7
    assert len(run.source.submitted) <= 7 * 4 * 8


@pytest.mark.parametrize(("shadow_success", "cause"), [(0.95, "mastered"), (0.5, "stalled"), (None, "outage")])
def test_mastery_needs_the_shadow_set_to_agree(tmp_path, shadow_success, cause):
    run = Run(tmp_path, tasks(10, "easy"), by_kind).advance(50)
    assert run.review({"ballast/shadow/success": shadow_success}).ending.cause == cause


def test_every_task_comes_back_after_an_outage(tmp_path):
    run = Run(tmp_path, tasks(20, "middling"), lambda t, s, step, rng: None if step <= 3 else by_kind(t, s, step, rng))
    assert {decision.route for *_, decision in run.advance(3).history} == {"dropped"}
    assert run.router.kinds[0].stuck_groups == 0 and not any(run.router.tasks.interval)
    assert len({task.id for step, task, _, _ in run.advance(25).history if step > 3}) == 20


def test_a_quarantined_kind_is_probed_and_released_by_progress(tmp_path):
    def late(task, stage, step, rng):
        return float(rng.random() < (0.5 if task.kind == "middling" or step > 30 else 0))

    run = Run(
        tmp_path, tasks(100, "late", "middling"), late, batch=16, router={"kind_patience": 8, "first_interval": 4}
    )
    assert {"task": None, "kind": "late", "reason": "no_path", "missing_tools": []} in run.advance(25).quarantined()
    assert any(task.kind == "late" and d.route == "train" for _, task, _, d in run.advance(50).history)
    assert not run.router.kind_probes


@pytest.mark.parametrize("pause", [3, 5, 17])
@pytest.mark.parametrize("router", [{"first_interval": 2, "kind_patience": 20}, {"observe_only": True}])
def test_a_resumed_run_draws_and_routes_as_an_unbroken_one(tmp_path, pause, router):
    catalog = tasks(10, *CHANCES) + tasks(10, "long", stages=3)
    unbroken = Run(tmp_path / "a", catalog, by_kind, router=router).advance(30)
    first = Run(tmp_path / "b", catalog, by_kind, router=router).advance(pause)
    state = first.saved()
    first.advance(2)  # work that a crash loses
    Run(tmp_path / "b", catalog, by_kind, step=pause, saved=state, router=router).advance(30 - pause)
    assert unbroken.step == 30
    assert (tmp_path / "b/groups.jsonl").read_text() == (tmp_path / "a/groups.jsonl").read_text()


def test_a_run_resumes_after_tasks_and_tools_came_and_went(tmp_path):
    lacking = tasks(10, "repair", missing_tools=("fix",))
    first = Run(
        tmp_path, tasks(10, *CHANCES) + lacking, by_kind, pipeline=Pipeline(1), router={"first_interval": 1}
    ).advance(40)
    assert first.count("no_path") and first.count("missing_tool") == 10
    changed = tasks(5, "fresh") + tasks(10, "repair", "hopeless") + tasks(5, "easy")
    second = Run(tmp_path, changed, by_kind, toolset=["fix"], step=40, saved=first.saved())
    assert second.places() == list(range(len(changed)))
    assert second.quarantined() == [] and second.count("replay") == 5
    assert {"fresh", "repair"} <= {task.kind for _, task, _, d in second.advance(3).history if d.route == "train"}


def test_observing_changes_nothing_and_reports_the_saving(tmp_path):
    catalog = tasks(8, *CHANCES) + tasks(8, "repair", missing_tools=("fix",))
    off = Run(tmp_path / "off", catalog, by_kind, router={"enable": False}).advance(5)
    watching = Run(tmp_path / "on", catalog, by_kind, router={"observe_only": True}).advance(5)
    assert watching.source.submitted == off.source.submitted and len(watching.groups.training) == 8
    assert watching.metrics["ballast/route/replay"] == 8 and watching.metrics["ballast/router/avoidable_rollouts"] == 32


def test_failure_weight_draws_a_failing_kind_more_and_priority_draws_a_mastered_one_less(tmp_path):
    def drawn(**settings):
        run = Run(tmp_path, tasks(2000, *CHANCES), by_kind, router={"kind_patience": 9999, **settings}).advance(40)
        return Counter(task.kind for _, task, draw, _ in run.history if not draw.review)

    plain, hopeful, focused = drawn(), drawn(failure_weight=1), drawn(priority_exponent=3, explore=0.01)
    assert hopeful["hopeless"] > 3 * plain["hopeless"] and focused["easy"] < plain["easy"] / 2


def test_a_batch_that_is_full_enough_is_not_refilled(tmp_path):
    def sizes(min_fill):
        run = Run(tmp_path, tasks(500, "middling"), by_kind, batch=16, router={"min_fill": min_fill})
        return [len(run.advance().groups.training) for _ in range(20)]

    assert 8 <= min(sizes(0.5)) < 16 <= min(sizes(1.0))


def test_router_state_of_the_first_release_loads(tmp_path):
    run = Run(tmp_path, tasks(50, *CHANCES), by_kind).advance(5)
    state = run.saved()
    for kind in state["router"]["kinds"].values():
        del kind["failed"]
    resumed = Run(tmp_path, tasks(50, *CHANCES), by_kind, step=5, saved=state)
    assert resumed.advance(3).history == [routed for routed in run.advance(3).history if routed.step > 5]


def test_difficulty_pools_and_dapos_filter_are_parts_that_resume(tmp_path):
    catalog = tasks(10, *CHANCES)
    router = {
        "sampler": {"_target_": "verl_plugins.routing.samplers.DifficultyPools"},
        "group_filter": {"_target_": "verl_plugins.routing.filters.RewardsDiffer"},
    }
    unbroken = Run(tmp_path / "a", catalog, by_kind, router=router).advance(20)
    state = Run(tmp_path / "b", catalog, by_kind, router=router).advance(7).saved()
    Run(tmp_path / "b", catalog, by_kind, step=7, saved=state, router=router).advance(13)
    assert (tmp_path / "b/groups.jsonl").read_text() == (tmp_path / "a/groups.jsonl").read_text()
    drawn = Counter(task.kind for _, task, _, _ in unbroken.history)
    assert drawn["middling"] > 1.25 * max(drawn["easy"], drawn["hopeless"])
    assert unbroken.groups.training == [group for group in unbroken.groups.finished if group.std]


@pytest.mark.parametrize(("trained", "rewards"), [(1, (1,)), (2, (0, 1))])
def test_a_lost_branch_trains_again_on_its_stored_success_also_after_a_resume(tmp_path, trained, rewards):
    def reward(task, stage, step, rng):
        return float(rng.random() < (0.5 if task.kind == "common" else 0.2 * (step <= 3)))

    def trained_on_rare(run):
        return [group for group in run.advance().groups.training if run.catalog[group.draw.task].kind == "rare"]

    tasks = [Task(f"{kind}{number}", kind) for kind in ("common", "rare") for number in range(40)]
    on, off = ({"replay_share": share, "trained_rollouts": trained, "pick": "best"} for share in (0.5, 0))
    state = Run(tmp_path / "a", tasks, reward, router=on).advance(5).saved()
    plain, resumed = (Run(tmp_path / "a", tasks, reward, step=5, saved=state, router=router) for router in (off, on))
    assert not [group for _ in range(5) for group in trained_on_rare(plain)]
    groups = [group for _ in range(5) for group in trained_on_rare(resumed)]
    assert len(groups) > 5 and {tuple(rollout.verdict.reward for rollout in group.trained) for group in groups} == {
        rewards
    }
    assert not resumed.source.held and not resumed.metrics.get("ballast/success/rare")


def test_replays_and_new_draws_start_together_so_that_timing_cannot_change_the_engines_batches(tmp_path):
    tasks = [Task(f"rare{number}", "rare") for number in range(40)]
    run = Run(tmp_path, tasks, lambda task, stage, step, rng: float(rng.random() < 0.2), router=REPLAY).advance(3)
    submissions, submit = [], run.source.submit
    run.source.submit = lambda draws, step: (submissions.append(draws), submit(draws, step))
    run.advance()
    assert {bool(draw.replay) for draw in submissions[0]} == {True, False}


def test_a_kind_whose_groups_never_train_has_no_yield(tmp_path):
    def reward(task, stage, step, rng):
        return fails_at_the_last_stage(task, stage, step, rng) if task.stages else by_kind(task, stage, step, rng)

    catalog = tasks(200, "long", stages=3) + tasks(200, "middling")
    run = Run(tmp_path, catalog, reward, router=BEST_ROLLOUT).advance(80)
    late = [(task.kind, decision) for step, task, _, decision in run.history if step > 40]
    assert all((decision.route == "train") == bool(decision.weights) for _, decision in late)
    assert 0 < sum(kind == "long" for kind, _ in late) < 0.2 * len(late)


def test_a_kind_that_the_users_filter_rejects_has_no_yield(tmp_path):
    router = {"group_filter": {"_target_": "simulation.OnlyKind", "kind": "wanted"}}
    run = Run(tmp_path, tasks(500, "wanted", "other"), by_kind, router=router).advance(40)
    late = Counter(task.kind for step, task, _, _ in run.history if step > 20)
    assert late["other"] < 0.25 * late.total()


def test_a_users_sampler_gets_stages_for_a_kind_that_never_succeeded(tmp_path):
    def only_the_first_stage(task, stage, step, rng):
        return float(stage == 0 and rng.random() < 0.3)

    router = {"sampler": {"_target_": "verl_plugins.routing.samplers.DifficultyPools"}}
    run = Run(tmp_path, tasks(100, "long", stages=3), only_the_first_stage, router=router).advance(2)
    assert {draw.stage for _, _, draw, decision in run.history if decision.weights} == {0}


def succeeds_early(task, stage, step, rng):
    return float(step <= 3 and rng.random() < 0.3)


def test_replays_do_not_keep_a_dead_run_going(tmp_path):
    plain, replaying = (Run(tmp_path, tasks(50, "any"), succeeds_early, router=router) for router in ({}, REPLAY))
    assert plain.advance(300).step == replaying.advance(300).step == 9
    assert replaying.metrics["ballast/replayed"] > 0 and replaying.ending


@pytest.mark.parametrize(("reward", "is_kept"), [(None, True), (0.0, False)])
def test_a_stored_success_is_forgotten_when_it_fails_and_not_when_its_judge_times_out(tmp_path, reward, is_kept):
    def stored():
        return set(run.saved()["parts"]["replay RareSuccesses"]["kept"]["any"])

    run = Run(tmp_path, tasks(50, "any"), succeeds_early, router={"replay_share": 1}).advance(3)
    before, run.source.replay_reward = stored(), reward
    run.advance(4)
    assert before and stored() == (before if is_kept else set()) and not run.groups.training


@pytest.mark.parametrize("router", [{}, *SUBSETS])
def test_wrong_answers_with_a_format_reward_train_only_beside_a_right_one(tmp_path, router):
    def reward(task, stage, step, rng):
        return 1.0 if rng.random() < 0.05 else rng.choice((0.0, 0.1))

    run, routed = Run(tmp_path, tasks(500, "any"), reward, router=router), []
    for _ in range(10):
        routed += run.advance().groups.finished
    assert all(bool(group.decision.weights) == (1 in group.scored) for group in routed)
    assert {"all_wrong", "signal"} <= {group.decision.reason for group in routed}


@pytest.mark.parametrize(
    ("refunds", "logged"), [([1e308], 1e308), ([sys.float_info.max], sys.float_info.max), ([math.inf, -math.inf], None)]
)
def test_vast_business_metrics_are_logged_monitored_and_reported(tmp_path, refunds, logged):
    def reward(task, stage, step, rng):
        return Verdict(rng.random(), metrics={"refund": rng.choice(refunds)})

    run = Run(
        tmp_path, [Task(str(number), "kind") for number in range(32)], reward, monitors={"business": {"refund": 5}}
    )
    for _ in range(8):
        run.review(run.advance().metrics)
    assert [row["data"]["ballast/refund"] for row in read_log(tmp_path / "metrics.jsonl")] == [
        pytest.approx(logged)
    ] * 8
    assert main(["report", str(tmp_path)]) == 0


@pytest.mark.parametrize("stop_on", [[], ["correctness"]])
def test_an_alarm_warns_or_stops(tmp_path, capsys, stop_on):
    run = Run(tmp_path, [Task("a", "k")], lambda *_: 0.0, monitors={"stop_on": stop_on})
    run.advance().review({"ballast/kl": float("nan")})
    assert "not finite" in capsys.readouterr().err
    assert [run.ending.cause] == stop_on if stop_on else run.ending is None


@pytest.mark.parametrize(("mean", "weight"), [(0, 0.2), (0.25, 0.2), (0.26, 1), (0.75, 1), (0.76, 0.2), (1, 0.2)])
def test_difficulty_pools_weigh_a_task_by_its_latest_mean_reward(mean, weight):
    pools = DifficultyPools()
    pools.observe(Task("a", "kind"), Group([mean, mean]))
    assert pools.state_dict()["weights"] == {"a": weight}
