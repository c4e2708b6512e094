"""Group-relative advantages."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..routing.group import ROUNDING_NOISE, STD_EPSILON, THRESHOLD_SLACK


@dataclass(frozen=True)
class GroupAdvantages:
    """One value per trajectory."""

    advantages: Tensor
    std: Tensor  # of its group's scorable rewards
    compared: Tensor  # it is scorable, and so is a sibling


def group_advantages(rewards: Tensor, groups: Sequence[Hashable], divide_by_std: bool = True) -> GroupAdvantages:
    """(reward - mean) / (sample std + 1e-6) within each group. A NaN reward is unscorable and takes no part."""
    group_sum, scorable = _summing(groups, rewards), rewards.isfinite()
    values = torch.where(scorable, rewards.double(), 0.0)
    count = group_sum(scorable)
    mean = group_sum(values) / count.clamp(min=1)
    centred = (values - mean) * scorable
    std = (group_sum(centred.square()) / (count - 1).clamp(min=1)).sqrt()
    centred = centred * (std > ROUNDING_NOISE * mean.abs())
    advantages = centred / (std + STD_EPSILON) if divide_by_std else centred
    return GroupAdvantages(advantages.float(), std, scorable & (count >= 2))


def odds_of_failure(rewards: Tensor, groups: Sequence[Hashable], success: float) -> Tensor:
    """For each trajectory, its group's failures per success; 1 where the group lacks either."""
    group_sum, threshold = _summing(groups, rewards), success - THRESHOLD_SLACK * abs(success)
    scorable = rewards.isfinite()
    failures, successes = group_sum(scorable & (rewards < threshold)), group_sum(scorable & (rewards >= threshold))
    return torch.where(failures * successes > 0, failures / successes, 1.0).float()


def _summing(groups: Sequence[Hashable], like: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that gives each trajectory the sum over its group."""
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    index = torch.tensor([numbers[group] for group in groups], device=like.device)
    return lambda terms: like.new_zeros(len(numbers), dtype=torch.float64).index_add(0, index, terms.double())[index]
