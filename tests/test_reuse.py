"""Groups that train again in later steps: their weights, their file, and real runs."""

import itertools
import math
import random

import pytest
import torch
from launching import FEW_TICKETS, SMALL, Launch

from verl_plugins.errors import BadInput
from verl_plugins.routing import TokenRow
from verl_plugins.trainer.reuse import FILE, KeptRow, RecentRows

STOCK_WORKER = "actor_rollout_ref.rollout.agent.agent_loop_manager_class=null"


def holding(lengths, step=1, max_weight=2.0):
    """Rows of these response lengths, by key, that first trained at `step`."""
    recent = RecentRows(2, max_weight)
    for key, length in lengths.items():
        columns = {"responses": torch.arange(length)}
        recent._kept[key] = KeptRow(TokenRow(key, [(0, length)]), False, 1.0, step, {"response_len": length}, columns)
    return recent


def weights_after(recent, keys, first, later, mask):
    recent.note_log_probs(keys, first)
    assert not recent.drift(keys, first, mask).any()
    return recent.weights(keys, recent.drift(keys, later, mask))


@pytest.mark.parametrize("seed", range(5))
def test_weighted_old_rollouts_have_the_mean_of_todays_policy(seed):
    """Every episode of three choices, of which each depends on those before it."""
    rng = random.Random(seed)
    episodes = list(itertools.product((0, 1), repeat=3))

    def log_probs():
        chance = {episode[:turn]: rng.uniform(0.1, 0.9) for episode in episodes for turn in range(3)}
        return torch.tensor([[abs(one[turn] - chance[one[:turn]]) for turn in range(3)] for one in episodes]).log()

    old, new = log_probs(), log_probs()
    keys = [f"group_{number}_0" for number in range(len(episodes))]
    recent = holding(dict.fromkeys(keys, 3), max_weight=math.inf)
    weights = torch.tensor(weights_after(recent, keys, old, new, torch.ones(len(keys), 3)))
    assert (old.sum(1).exp() * weights).tolist() == pytest.approx(new.sum(1).exp().tolist(), rel=1e-4)


def test_a_weight_covers_all_of_a_rollouts_rows_and_only_its_sampled_tokens_and_is_capped():
    keys = ["a_0_0", "a_0_1", "a_1_0"]
    first = torch.zeros(3, 2) - 3
    later = first + torch.tensor([[-0.5, math.nan], [0.25, 9.0], [1.0, 1.0]])
    mask = torch.tensor([[1, 0], [1, 0], [1, 1]])
    weights = weights_after(holding({"a_0_0": 2, "a_0_1": 1, "a_1_0": 2}), keys, first, later, mask)
    assert weights == pytest.approx([math.exp(-0.25), math.exp(-0.25), 2.0])


def test_a_checkpoint_holds_the_rows_that_will_train_again(tmp_path):
    (tmp_path / FILE).parent.mkdir()
    recent, mask = holding({"a_0_0": 2}, step=4), torch.ones(1, 2)
    recent.note_log_probs(["a_0_0"], torch.tensor([[-1.0, -2.0]]))
    recent.save(tmp_path, step=6)
    assert not (tmp_path / FILE).exists()

    recent.save(tmp_path, step=5)
    resumed = RecentRows(2, 2.0)
    resumed.load(tmp_path)
    assert resumed.drift(["a_0_0"], torch.tensor([[-1.5, -1.0]]), mask).tolist() == [[-0.5, 1.0]]

    rescored = RecentRows(2, 2.0, scoring="another verifier")
    rescored.load(tmp_path)
    assert not rescored._kept


@pytest.mark.parametrize("kept_bytes", [0, 10, 500, -1])
def test_a_damaged_file_is_named(tmp_path, kept_bytes):
    (tmp_path / FILE).parent.mkdir()
    holding({"a_0_0": 2}).save(tmp_path, step=1)
    (tmp_path / FILE).write_bytes((tmp_path / FILE).read_bytes()[:kept_bytes])
    with pytest.raises(BadInput, match=r"recent_rows\.pt is damaged"):
        RecentRows(2, 2.0).load(tmp_path)


@pytest.mark.training
def test_a_reused_row_gets_its_own_reference_log_probs_back(tmp_path):
    """A policy that does not learn stays the reference."""
    brief = ("trainer.total_training_steps=3", "trainer.val_before_train=false", "trainer.test_freq=-1")
    run = Launch(tmp_path, "aftersales_tiny", *SMALL, *FEW_TICKETS, *brief, "actor_rollout_ref.actor.optim.lr=0")
    assert all(step["ballast/reused_groups"] and abs(step["actor/kl_loss"]) < 1e-6 for step in run.steps[1:])
    for row in torch.load(run.run / "global_step_3" / FILE)["rows"]:
        sampled = row["columns"]["response_mask"].bool()
        assert torch.allclose(row["reference_log_probs"][sampled], row["first_log_probs"][sampled], atol=1e-3)


@pytest.mark.training
def test_a_group_trains_in_three_steps_and_its_drift_is_not_taken_for_a_stale_engine(tmp_path):
    brief = ("trainer.total_training_steps=4", "trainer.val_before_train=false", "trainer.test_freq=-1")
    run = Launch(tmp_path, "aftersales_tiny", *SMALL, *FEW_TICKETS, *brief, STOCK_WORKER)
    assert "ballast/reused_groups" not in run.steps[0]
    for number, step in enumerate(run.steps[1:], start=1):
        earlier = run.steps[max(number - 2, 0) : number]
        assert step["ballast/reused_groups"] == sum(one["ballast/trained_groups"] for one in earlier)
        assert step["ballast/reused_tokens"] == sum(one["ballast/trained_tokens"] for one in earlier)
        assert step["perf/total_num_tokens"] == step["ballast/trained_tokens"] + step["ballast/reused_tokens"]
        assert 0.3 < step["ballast/reused_weight"] < 1.5 and abs(step["ballast/reused_weight"] - 1) > 1e-3
        assert step["training/rollout_probs_diff_max"] < 1e-4 and abs(step["rollout_corr/k3_kl"]) < 1e-6
        assert step["ballast/queued_rows"] <= step["ballast/rollouts"] + step["ballast/rollouts"] / 4
    # Of four rollouts, GRPO's own advantages are at most 1.5.
    assert max(step["critic/advantages/max"] for step in run.steps[1:]) > 1.501

    fewer_tickets = ("ballast.tickets.train=399", "trainer.total_training_steps=6")
    resumed = Launch(tmp_path, "aftersales_tiny", *SMALL, *FEW_TICKETS, *brief, STOCK_WORKER, *fewer_tickets)
    fifth, sixth = resumed.steps[4:]
    assert (resumed.run / "global_step_4" / FILE).exists() and "ballast/reused_groups" not in fifth
    assert sixth["ballast/reused_groups"] == fifth["ballast/trained_groups"]
