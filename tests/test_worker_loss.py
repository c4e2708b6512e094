"""From stored rollouts to a gradient, in the shapes that verl's trainer and workers use."""

import pytest
import torch
from verl.utils import tensordict_utils as tu

from verl_plugins.adapter.trainer.loss import SEEN, WorkerLoss
from verl_plugins.adapter.trainer.targets import compute_targets, staleness_metrics
from verl_plugins.cli.recipe import load_recipe
from verl_plugins.objective.loss import AVERAGING_MODES
from verl_plugins.objective.policy import Ratio

LENGTHS, PROMPT = (2, 5, 40, 200), 3


def nested(rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def worker_gradient(mode="token-mean", ranks=1, micro_batches=1, beta=0.1, swap=False, **extra):
    """Micro-batches add up and ranks are averaged, as in verl's engine."""
    torch.manual_seed(0)
    weights = torch.randn(PROMPT + max(LENGTHS), requires_grad=True)
    rows = []
    for length in LENGTHS:
        old = (-weights.sigmoid())[PROMPT - 1 : PROMPT - 1 + length].detach() + 0.05 * torch.randn(length)
        policies = (old, old + torch.randn(length))[:: -1 if swap else 1]
        rows.append(
            {
                "prompts": torch.zeros(PROMPT),
                "responses": torch.zeros(length),
                "response_mask": (torch.arange(length) % 7 < 5).long(),
                "call_ids": torch.arange(length) // 7 + 1,
                "advantages": torch.randn(1).expand(length),
                "rollout_is_weights": torch.rand(length) + 0.5,
                **dict(zip(("old_log_probs", "ref_log_prob"), policies, strict=True)),
            }
        )
    shared = {"batch_num_tokens": sum(int(row["response_mask"].sum()) for row in rows), "global_batch_size": 4}
    size, metrics = len(rows) // (ranks * micro_batches), {}
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        fields = {name: nested(row[name] for row in part) for name in part[0]}
        data = tu.get_tensordict(fields, {**shared, "dp_size": ranks, "kl_beta": beta, **extra})
        log_probs = nested(-weights.sigmoid()[: PROMPT + len(row["responses"])] for row in part)
        loss, found = WorkerLoss(Ratio(), mode, 200, 0.01)({"log_probs": log_probs, "entropy": -log_probs}, data)
        (loss / ranks).backward()
        for name, metric in found.items():
            metrics[name] = metrics.get(name, 0) + metric.aggregate() / ranks
    return weights.grad, metrics


@pytest.mark.parametrize("mode", AVERAGING_MODES)
@pytest.mark.parametrize(("ranks", "micro_batches"), [(1, 2), (1, 4), (2, 1), (2, 2)])
def test_the_split_of_a_batch_changes_neither_gradient_nor_metrics(mode, ranks, micro_batches):
    (whole, whole_metrics), (split, split_metrics) = worker_gradient(mode), worker_gradient(mode, ranks, micro_batches)
    torch.testing.assert_close(split, whole)
    assert split_metrics == pytest.approx(whole_metrics, rel=1e-4)


def test_the_batchs_beta_changes_the_gradient():
    none, some, double = (worker_gradient(beta=beta)[0] for beta in (0.0, 0.1, 0.2))
    assert (some - none).norm() > 1e-4
    torch.testing.assert_close(double - some, some - none)


def test_a_short_batchs_weight_scales_the_gradient_and_none_of_its_terms():
    (full, metrics), (short, short_metrics) = worker_gradient(), worker_gradient(update_weight=0.25)
    torch.testing.assert_close(4 * short, full)
    assert short_metrics == metrics


def test_the_worker_does_not_swap_the_reference_and_the_old_policy():
    assert worker_gradient()[1]["kl_loss"] > 0.1  # the reference is far away, and the old policy near
    assert worker_gradient(swap=True)[1]["kl_loss"] < 0.01


def targets_for(rewards, *overrides, keys=None, drift=None, masks=None, beta=0.1):
    recipe = load_recipe("aftersales_cpu", ("ballast.advantage.favour_hard=0", *overrides), with_verl=True)
    rows = len(rewards)
    old = torch.full((rows, 6), -1.0)
    data = {
        "response_mask": torch.tensor(masks or [[1, 1, 1, 1, 0, 1]] * rows),
        "rm_scores": torch.nn.functional.pad(torch.tensor(rewards, dtype=torch.float32)[:, None], (5, 0)),
        "old_log_probs": old,
        "ref_log_prob": old - torch.arange(rows)[:, None],
        "rollout_log_probs": old - torch.tensor(drift or [0.0] * rows)[:, None],
    }
    spans = [[(0, 2, "call"), (2, 4, "call"), (5, 6, "text")]] * rows
    return compute_targets(data, keys or [f"g_{n}_0" for n in range(rows)], spans, recipe.config, recipe.settings, beta)


REJECT = (
    "algorithm.rollout_correction.rollout_rs=seq_mean_k2",
    "algorithm.rollout_correction.rollout_rs_threshold=0.5",
)


def test_a_trajectory_masked_whole_leaves_its_groups_statistics():
    targets, metrics = targets_for([1, 1, 0], *REJECT, drift=[0, 0, 3.0])
    assert not targets["response_mask"].any() and not targets["loss_mask"].any() and not targets["advantages"].any()
    assert metrics["ballast/masked_rollouts"] == 1
    targets, _ = targets_for([1, 0, 0], *REJECT, drift=[0, 0, 3.0])
    assert targets["advantages"][:, 0].tolist() == pytest.approx([0.7071, -0.7071, 0], abs=1e-3)
    assert targets["loss_mask"].sum() == 10


def test_a_lone_survivor_and_padding_do_not_train_even_without_the_router():
    keys, masks = ["a_0_0", "b_0_0", "b_1_0", "padx_0_0"], [[1] * 6] * 3 + [[0] * 6]
    targets, _ = targets_for([0.8, 1, 0, 0], "ballast.router.enable=false", keys=keys, masks=masks)
    assert targets["response_mask"].any(1).tolist() == [False, True, True, False]


def test_favour_hard_weighs_a_group_by_its_failures_per_success():
    groups = {"hard": [1, 0, 0, 0.6, 0], "easy": [1, 0.9, 1, 1, 0], "none": [0.6, 0], "all": [1, 0.9]}
    keys = [f"{name}_{sample}_0" for name, rewards in groups.items() for sample in range(len(rewards))]
    rewards = [reward for each in groups.values() for reward in each]
    plain, weighed = (
        targets_for(rewards, f"ballast.advantage.favour_hard={power}", keys=keys)[0]["advantages"][:, 0]
        for power in (0, 0.5)
    )
    assert (weighed / plain).tolist() == pytest.approx([2] * 5 + [0.5] * 5 + [1] * 4)


def test_rows_of_one_sample_count_once():
    targets, _ = targets_for([1, 1, 1, 0], keys=["g_0_0", "g_0_1", "g_0_2", "g_1_0"])
    assert targets["advantages"][:, 0].tolist() == pytest.approx([0.7071] * 3 + [-0.7071], abs=1e-3)


@pytest.mark.parametrize(
    ("level", "logs"),
    [
        ("token", [0.1] * 4 + [None, 0.1]),
        ("tool_call", [0.2] * 4 + [None, 0.1]),
        ("trajectory", [0.5] * 4 + [None, 0.5]),
    ],
)
def test_weights_at_each_level_keep_neighbouring_calls_apart(level, logs):
    targets, metrics = targets_for([1, 0], f"ballast.tis.level={level}", drift=[0.1, 2.0])
    expected = torch.tensor([-torch.inf if each is None else each for each in logs]).exp()
    torch.testing.assert_close(targets["rollout_is_weights"][0], expected)
    assert metrics["ballast/tis/truncated"] == 0.5 and metrics["rollout_corr/k3_kl"] > 1


def test_kl_in_the_reward_uses_ballasts_beta():
    targets, _ = targets_for([1, 0], "+variant=[kl_in_reward,dr_grpo]", beta=0.1)
    assert targets["token_level_rewards"].sum(1).tolist() == pytest.approx([1, -0.5])
    assert targets["advantages"][:, 0].tolist() == pytest.approx([0.75, -0.75])


@pytest.mark.parametrize("level", ["token", "tool_call", "trajectory"])
def test_a_batchs_only_update_needs_no_pass_for_old_log_probs(level):
    recipe = load_recipe("aftersales_cpu", [f"ballast.tis.level={level}"], with_verl=True)
    torch.manual_seed(0)
    current, mask = -torch.rand(4, PROMPT + 9, requires_grad=True), (torch.arange(9) % 4 < 3).long().expand(4, 9)
    old = current.detach()[:, PROMPT - 1 : -1]
    stored = {"response_mask": mask, "rm_scores": torch.rand(4, 9), "rollout_log_probs": old + 0.5 * torch.randn(4, 9)}

    def update(stored):
        keys, spans = [f"g_{row}_0" for row in range(4)], [[(0, 3, "call"), (4, 7, "call")]] * 4
        targets, metrics = compute_targets(stored, keys, spans, recipe.config, recipe.settings, 0.0)
        fields = stored | targets | {"prompts": torch.zeros(4, PROMPT), "responses": torch.zeros(4, 9)}
        shared = {"batch_num_tokens": int(mask.sum()), "global_batch_size": 4, "dp_size": 1, "kl_beta": 0.0}
        data = tu.get_tensordict({name: nested(each) for name, each in fields.items()}, shared)
        loss, found = WorkerLoss.from_config(recipe.config, recipe.settings)({"log_probs": nested(current)}, data)
        return torch.autograd.grad(loss, current)[0], metrics, found

    (expected, metrics, _), (gradient, _, found) = update(stored | {"old_log_probs": old}), update(stored)
    torch.testing.assert_close(gradient, expected)
    reported = staleness_metrics([found[SEEN]], recipe.config, recipe.settings)
    del metrics["ballast/masked_rollouts"]
    assert {name: reported[name] for name in metrics} == pytest.approx(metrics, rel=1e-3, abs=1e-5)
    assert metrics["rollout_corr/k3_kl"] > 0.01
