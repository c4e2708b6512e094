import dataclasses
import math
from typing import get_args

import numpy as np
import pytest
import torch
from estimator_bias import UNCAPPED, relative_bias
from hypothesis import given
from hypothesis import strategies as st
from tensors import AVERAGING_MODES, nested
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.utils import tensordict_utils as tu
from verl.workers.config import ActorConfig

from verl_plugins.objective import BetaController, Ratio, truncated_weights, weight_metrics
from verl_plugins.routing import Group
from verl_plugins.settings import Form, KlSettings, Level, RatioSettings, TisSettings
from verl_plugins.trainer.loss import ActorLoss

UNITS = [(level, form) for level in get_args(Level) for form in get_args(Form)]
seeds, units, modes = st.integers(0, 10**6), st.sampled_from(UNITS), st.sampled_from(AVERAGING_MODES)


@dataclasses.dataclass(frozen=True)
class LossInputs:
    log_probs: torch.Tensor
    old_log_probs: torch.Tensor
    advantages: torch.Tensor
    mask: torch.Tensor
    call_ids: torch.Tensor
    importance_weights: torch.Tensor
    reference_log_probs: torch.Tensor
    entropy: torch.Tensor


def make(seed, drift=0.2, rows=4, width=14):
    """Calls may touch each other, and may have masked tokens inside."""
    torch.manual_seed(seed)
    old = -3 * torch.rand(rows, width)
    pieces = (torch.rand(rows, width) < 0.3).cumsum(1) + 1
    return LossInputs(
        log_probs=(old + drift * torch.randn(rows, width)).requires_grad_(),
        old_log_probs=old,
        advantages=torch.randn(rows, 1).expand(rows, width),
        mask=torch.rand(rows, width) < 0.75,
        call_ids=pieces * (pieces % 3 != 0),
        importance_weights=(2 * torch.rand(rows, 1)).expand(rows, width),
        reference_log_probs=old + 0.5 * torch.randn(rows, width),
        entropy=torch.rand(rows, width).requires_grad_(),
    )


def ratio_of(level, form):
    return Ratio.from_settings(RatioSettings(level=level, form=form))


def actor_loss(x, ratio, beta=0.0, bonus=0.0, mode="token-mean"):
    """As a worker computes it, on rows with a prompt of one token. Without a `ratio` it is verl's `vanilla`."""
    rows, width = x.mask.shape
    kl = {"use_kl_loss": True, "kl_loss_type": "low_var_kl"}
    actor = ActorConfig(
        strategy="fsdp2", rollout_n=4, use_dynamic_bsz=True, loss_agg_mode=mode, entropy_coeff=bonus, **kl
    )
    fields = {
        "prompts": torch.zeros(rows, 1),
        "responses": torch.zeros(rows, width),
        "response_mask": x.mask,
        "old_log_probs": x.old_log_probs,
        "advantages": x.advantages,
        "call_ids": x.call_ids,
        "rollout_is_weights": x.importance_weights,
        "ref_log_prob": x.reference_log_probs,
    }
    shared = {"batch_num_tokens": int(x.mask.sum()), "global_batch_size": rows, "dp_size": 1, "kl_beta": beta}
    data = tu.get_tensordict({name: nested(field) for name, field in fields.items()}, shared)
    outputs = {name: nested(torch.nn.functional.pad(getattr(x, name), (0, 1))) for name in ("log_probs", "entropy")}
    loss, metrics = ActorLoss(actor, ratio)(outputs, data)
    return loss, {name: metric.aggregate() for name, metric in metrics.items() if name != "kl_coef"}


def gradient(loss, x):
    return torch.autograd.grad(loss, x.log_probs)[0]


def units_of(x, row, level):
    """(token positions, whether they are pooled) for each unit of a row."""
    found = {}
    for t in x.mask[row].nonzero()[:, 0].tolist():
        call = int(x.call_ids[row, t])
        key = "all" if level == "trajectory" else f"call {call}" if level == "tool_call" and call else t
        found.setdefault(key, []).append(t)
    return [(positions, isinstance(key, str)) for key, positions in found.items()]


def slow_loss(x, ratio, beta, bonus):
    """One term per unit, as on paper. A product's value counts once per token, and its gradient once."""
    total = 0
    for row in range(len(x.mask)):
        for positions, is_pooled in units_of(x, row, ratio.level):
            n, log_ratio = len(positions), sum(x.log_probs[row, t] - x.old_log_probs[row, t] for t in positions)
            r = torch.exp(log_ratio / n if ratio.form == "geometric" else log_ratio)
            low, high = ratio.unit_clip if is_pooled else ratio.token_clip
            advantage = x.advantages[row, 0]
            gain = torch.min(r * advantage, r.clamp(1 - low, 1 + high) * advantage)
            gain = torch.max(gain, ratio.dual_clip * advantage) if advantage < 0 else gain
            gain = gain * x.importance_weights[row, 0]
            total = total - (n * gain if ratio.form == "geometric" else gain + (n - 1) * gain.detach())
            for t in positions:
                back = x.reference_log_probs[row, t] - x.log_probs[row, t]
                total = total + beta * (back.exp() - back - 1).clamp(max=10) - bonus * x.entropy[row, t]
    return total / x.mask.sum()


@given(seeds, units, st.sampled_from([1e-4, 0.01, 0.2, 0.6]))
def test_values_and_gradients_match_a_slow_loop(seed, unit, drift):
    x, ratio = make(seed, drift), ratio_of(*unit)
    fast, slow = actor_loss(x, ratio, 0.3, 0.1)[0], slow_loss(x, ratio, 0.3, 0.1)
    torch.testing.assert_close(fast, slow, atol=1e-5, rtol=1e-4)
    leaves = (x.log_probs, x.entropy)
    torch.testing.assert_close(
        torch.autograd.grad(fast, leaves), torch.autograd.grad(slow, leaves), atol=1e-6, rtol=1e-4
    )


@given(seeds, modes, st.sampled_from([0.05, 0.5, 2.0]))
def test_token_level_equals_verls_vanilla(seed, mode, drift):
    x = make(seed, drift)
    x = dataclasses.replace(x, advantages=torch.randn(4, 14), importance_weights=2 * torch.rand(4, 14))
    theirs, _ = actor_loss(x, None, beta=0.3, mode=mode)
    ours, _ = actor_loss(x, Ratio("token"), beta=0.3, mode=mode)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(gradient(ours, x), gradient(theirs, x), atol=1e-6, rtol=1e-4)


@given(seeds, units)
def test_on_policy_every_level_has_the_same_gradient(seed, unit):
    x = make(seed, drift=0)
    per_token, other = (gradient(actor_loss(x, ratio)[0], x) for ratio in (Ratio("token"), ratio_of(*unit)))
    assert per_token.any()
    torch.testing.assert_close(other, per_token)


@given(seeds, units)
def test_importance_weights_match_a_slow_loop(seed, unit):
    x, (level, form) = make(seed, drift=0.5), unit
    weights = truncated_weights(x.log_probs, x.old_log_probs, x.mask, TisSettings(level=level, form=form), x.call_ids)
    expected = torch.zeros_like(weights)
    for row in range(len(weights)):
        for positions, _ in units_of(x, row, level):
            product = math.prod(math.exp(x.log_probs[row, t].item() - x.old_log_probs[row, t]) for t in positions)
            expected[row, positions] = min(product ** (1 / len(positions) if form == "geometric" else 1), 2.0)
    torch.testing.assert_close(weights, expected)
    assert not weights.requires_grad


@pytest.mark.parametrize(("ours", "theirs"), [("token", "token"), ("trajectory", "sequence")])
def test_importance_weights_agree_with_verls_two_levels(ours, theirs):
    x = make(0, drift=0.5)
    expected, _ = compute_rollout_correction_weights(x.log_probs.detach() - x.old_log_probs, x.mask.long(), theirs)
    torch.testing.assert_close(
        truncated_weights(x.log_probs, x.old_log_probs, x.mask, TisSettings(level=ours)), expected
    )


def test_weight_metrics():
    found = weight_metrics(torch.tensor([[2.0, 1.0, 1.0, 9.0]]), torch.tensor([[True, True, True, False]]), cap=2)
    assert found == pytest.approx({"mean": 4 / 3, "truncated": 1 / 3, "ess": 16 / 18})


@pytest.mark.parametrize("seed", range(3))
def test_uncapped_trajectory_weights_give_the_exact_gradient_and_token_weights_do_not(seed):
    assert relative_bias(TisSettings(level="trajectory", cap=UNCAPPED), 0.5, seed) < 1e-5
    assert relative_bias(TisSettings(level="token", cap=UNCAPPED), 0.5, seed) > 0.01


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wild_log_ratios_and_rubbish_under_the_mask_stay_finite(unit, dtype):
    x = make(1)
    rubbish = torch.tensor([-torch.inf, torch.nan]).repeat(4, 7)

    def spoilt(values):
        return torch.where(x.mask, values.detach(), rubbish).to(dtype)

    wild = spoilt(x.old_log_probs + 100 * torch.randn(4, 14).sign()).requires_grad_()
    names = ("old_log_probs", "reference_log_probs", "entropy", "advantages")
    x = dataclasses.replace(x, log_probs=wild, **{name: spoilt(getattr(x, name)) for name in names})
    weights = truncated_weights(x.old_log_probs, wild, x.mask, TisSettings(level=unit[0], form=unit[1]), x.call_ids)
    loss, metrics = actor_loss(dataclasses.replace(x, importance_weights=weights), ratio_of(*unit), 0.1, 0.01)
    assert all(tensor.isfinite().all() for tensor in (loss, gradient(loss, x), weights))
    assert all(map(math.isfinite, metrics.values()))


def test_the_kl_is_to_the_reference_and_the_ratio_to_the_old_policy():
    x = make(2)
    on_old = dataclasses.replace(x, log_probs=x.old_log_probs)
    on_reference = dataclasses.replace(x, log_probs=x.reference_log_probs)
    at_old, at_reference = (actor_loss(batch, Ratio(), beta=1)[1] for batch in (on_old, on_reference))
    assert at_old["kl_loss"] > 0.01 and at_old["actor/ppo_kl"] == at_old["actor/pg_clipfrac"] == 0
    assert at_reference["kl_loss"] == 0 and at_reference["actor/pg_clipfrac"] > 0


def test_advantages_of_the_worked_groups_equal_verls():
    rewards = torch.tensor([[0.92, 0.31, 0.68, 0.14], [0.96, 0.97, 0.95, 0.96], [0.10, 0.12, 0.08, 0.11]])
    expected = [1.154, -0.574, 0.474, -1.055, 0, 1.225, -1.225, 0, -0.146, 1.025, -1.317, 0.439]
    ours = [advantage for row in rewards.tolist() for advantage in Group(row).advantages()]
    theirs, _ = core_algos.compute_grpo_outcome_advantage(
        rewards.view(12, 1), torch.ones(12, 1), np.array(list("aaaabbbbcccc"))
    )
    assert ours == pytest.approx(expected, abs=1e-3) and theirs[:, 0].tolist() == pytest.approx(ours, abs=1e-4)


def test_unscorable_rewards_leave_the_baseline():
    group = Group([1, 0, None, math.nan])
    assert group.mean == 0.5 and group.advantages() == pytest.approx([0.7071, -0.7071, None, None], abs=1e-3)


def test_beta_holds_the_kl_on_a_ten_armed_bandit():
    def final_kl(beta):
        torch.manual_seed(0)
        logits, rewards = torch.zeros(10, requires_grad=True), torch.linspace(0, 1, 10)
        optimizer, ones = torch.optim.Adam([logits], lr=0.05), torch.ones(32, 1)
        for _ in range(150):
            arms = torch.multinomial(logits.softmax(0), 32, replacement=True)
            advantages = [Group(row).advantages() for row in rewards[arms].view(4, 8).tolist()]
            log_probs, reference = logits.log_softmax(0)[arms, None], -math.log(10) * ones
            x = LossInputs(
                log_probs,
                log_probs.detach(),
                torch.tensor(advantages).view(32, 1),
                ones.bool(),
                ones.long(),
                ones,
                reference,
                ones,
            )
            optimizer.zero_grad()
            actor_loss(x, Ratio(), beta)[0].backward()
            optimizer.step()
        return (logits.softmax(0) * (logits.log_softmax(0) + math.log(10))).sum().item()

    assert final_kl(0.5) < 0.7 * final_kl(0.0)


def test_beta_follows_the_rule_within_its_bounds():
    controller, seen = BetaController(KlSettings()), []
    for kl in (0.46, 1.5 * 0.3, 0.15, 0.14, math.nan, math.inf):
        controller.observe(kl)
        seen.append(controller.beta)
    assert seen == pytest.approx([0.075, 0.075, 0.075, 0.05, 0.05, 0.05])
    for kl, bound in ((0, 0.02), (9, 0.5)):
        for _ in range(30):
            controller.observe(kl)
        assert controller.beta == bound


@pytest.mark.parametrize(("settings", "floor"), [({"beta": 0.005}, 0.005), ({"min_beta": 0.001}, 0.001)])
def test_a_lower_start_or_floor_lets_beta_go_that_low(settings, floor):
    controller = BetaController(KlSettings(**settings))
    for kl in [9] * 3 + [0] * 30:
        controller.observe(kl)
    assert controller.beta == floor


@given(st.lists(st.floats(0, 1.2), min_size=6, max_size=6))
def test_beta_resumes_as_if_unbroken(kls):
    unbroken, resumed = BetaController(KlSettings()), BetaController(KlSettings())
    for step, kl in enumerate(kls):
        if step == 3:
            resumed.load_state_dict(unbroken.state_dict())
        unbroken.observe(kl)
        resumed.observe(kl if step >= 3 else 0.3)
    assert resumed.beta == unbroken.beta
