"""From stored rollouts to a gradient, in the shapes that verl's trainer and workers use."""

import numpy as np
import pytest
import torch
from tensors import AVERAGING_MODES, nested
from verl.protocol import DataProto
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils import tensordict_utils as tu
from verl.workers.config import ActorConfig

from verl_plugins.objective import Ratio
from verl_plugins.trainer.advantages import after_advantages, before_advantages
from verl_plugins.trainer.launch.plan import make_plan
from verl_plugins.trainer.loss import ActorLoss
from verl_plugins.trainer.recipe import load_recipe
from verl_plugins.trainer.shadow import assured_success

LENGTHS, PROMPT = (2, 5, 40, 200), 3
CALLS = Ratio()


def worker_gradient(mode="token-mean", ranks=1, micro_batches=1, beta=0.1, swap=False, ratio=CALLS, **extra):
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
    terms = {"use_kl_loss": True, "entropy_coeff": 0.01, "loss_agg_mode": mode, "loss_scale_factor": 200}
    actor = ActorConfig(strategy="fsdp2", rollout_n=4, use_dynamic_bsz=True, **terms)
    size, metrics = len(rows) // (ranks * micro_batches), {}
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        fields = {name: nested(row[name] for row in part) for name in part[0]}
        data = tu.get_tensordict(fields, {**shared, "dp_size": ranks, "kl_beta": beta, **extra})
        log_probs = nested(-weights.sigmoid()[: PROMPT + len(row["responses"])] for row in part)
        loss, found = ActorLoss(actor, ratio)({"log_probs": log_probs, "entropy": -log_probs}, data)
        (loss / ranks).backward()
        del found["kl_coef"]
        for name, metric in found.items():
            metrics[name] = metrics.get(name, 0) + metric.aggregate() / ranks
    return weights.grad, metrics


@pytest.mark.parametrize("mode", AVERAGING_MODES)
@pytest.mark.parametrize(("ranks", "micro_batches"), [(1, 2), (1, 4), (2, 1), (2, 2)])
def test_the_split_of_a_batch_changes_neither_gradient_nor_metrics(mode, ranks, micro_batches):
    (whole, whole_metrics), (split, split_metrics) = worker_gradient(mode), worker_gradient(mode, ranks, micro_batches)
    torch.testing.assert_close(split, whole)
    assert split_metrics == pytest.approx(whole_metrics, rel=1e-4)


@pytest.mark.parametrize("ratio", [CALLS, None])
def test_the_batchs_beta_changes_the_gradient(ratio):
    none, some, double = (worker_gradient(beta=beta, ratio=ratio)[0] for beta in (0.0, 0.1, 0.2))
    assert (some - none).norm() > 1e-4
    torch.testing.assert_close(double - some, some - none)


def test_a_short_batchs_weight_scales_the_gradient_and_none_of_its_terms():
    (full, metrics), (short, short_metrics) = worker_gradient(), worker_gradient(update_weight=0.25)
    torch.testing.assert_close(4 * short, full)
    assert short_metrics == metrics


def test_the_worker_does_not_swap_the_reference_and_the_old_policy():
    assert worker_gradient()[1]["kl_loss"] > 0.1  # the reference is far away, and the old policy near
    assert worker_gradient(swap=True)[1]["kl_loss"] < 0.01


def targets_for(rewards, *overrides, keys=None, drift=None, weights=None, rubbish=None):
    """Ballast's two additions, around the functions that verl's advantage stage calls."""
    recipe = load_recipe("aftersales_cpu", overrides, with_verl=True)
    config, rows = recipe.config, len(rewards)
    make_plan(config, recipe.settings).apply(config)
    keys, old = keys or [f"g_{n}_0" for n in range(rows)], torch.full((rows, 6), -1.0)
    data = {
        "response_mask": torch.tensor([[1, 1, 1, 1, 0, 1]] * rows),
        "rm_scores": torch.nn.functional.pad(torch.tensor(rewards, dtype=torch.float32)[:, None], (5, 0)),
        "old_log_probs": old,
        "rollout_log_probs": old - torch.tensor(drift or [0.0] * rows)[:, None],
    }
    data["rollout_log_probs"][:, 4] = rubbish or 0.0
    calls = [[(0, 2), (2, 4)]] * rows
    added, metrics = before_advantages(data, calls, [False] * rows, torch.zeros_like(old), config, recipe.settings)

    batch = DataProto.from_dict({**data, **added, "token_level_rewards": data["rm_scores"]})
    batch.non_tensor_batch["uid"] = np.array([key.split("_")[0] for key in keys], dtype=object)
    batch, verls = compute_rollout_correction_and_add_to_batch(batch, config.algorithm.rollout_correction)
    batch = compute_advantage_for_multi_trajectories(
        batch, keys, config.algorithm.adv_estimator, config=config.algorithm
    )

    data = dict(batch.batch.items())
    settled, found = after_advantages(data, keys, weights or [1.0] * rows, config)
    return data | added | settled, metrics | verls | found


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


def test_a_lone_survivor_of_rejection_sampling_does_not_train_even_without_the_router():
    keys = ["a_0_0", "a_1_0", "b_0_0", "b_1_0"]
    targets, _ = targets_for([0.8, 0, 1, 0], *REJECT, "ballast.router.enable=false", keys=keys, drift=[0, 3.0, 0, 0])
    assert targets["response_mask"].any(1).tolist() == [False, False, True, True]


def test_rounding_noise_is_not_normalised_up():
    rewards = [torch.nextafter(torch.tensor(0.7), torch.tensor(1.0)).item(), *[0.7] * 6]
    assert not targets_for(rewards, "ballast.router.enable=false")[0]["advantages"].any()


def test_the_routers_weights_scale_verls_advantages_or_are_the_advantages_of_a_subset():
    whole, _ = targets_for([1, 0], weights=[2.0, 2.0])
    assert whole["advantages"][:, 0].tolist() == pytest.approx([1.4142, -1.4142], abs=1e-3)
    subset, _ = targets_for([1, 0], "ballast.router.trained_rollouts=2", weights=[0.5, -1.5])
    assert subset["advantages"].tolist() == [[weight] * 4 + [0, weight] for weight in (0.5, -1.5)]


@pytest.mark.parametrize("rubbish", [-torch.inf, torch.nan])
def test_rubbish_under_the_mask_reaches_no_weight_and_no_figure(rubbish):
    targets, metrics = targets_for([1, 0], rubbish=rubbish)
    assert targets["rollout_is_weights"].tolist() == [[1, 1, 1, 1, 0, 1]] * 2 and metrics["rollout_corr/k3_kl"] == 0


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
    expected = torch.tensor([-torch.inf if value is None else value for value in logs]).exp()
    torch.testing.assert_close(targets["rollout_is_weights"][0], expected)
    assert metrics["ballast/tis/truncated"] == 0.5 and metrics["rollout_corr/k3_kl"] > 1


def test_unscorable_shadow_rollouts_count_against_a_policy_that_would_be_the_best():
    shadow = {"ballast/shadow/success": 1.0, "ballast/shadow/episodes": 60, "ballast/shadow/unscorable": 40}
    assert assured_success(shadow) == 0.6 and assured_success({"ballast/shadow/unscorable": 100}) is None
