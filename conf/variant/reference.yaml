# @package _global_
# The router with plain GRPO: every rollout of a group trains, nothing is replayed, and each batch is filled.
ballast:
  router: {trained_rollouts: null, replay_share: 0, min_fill: 1, unlock_rate: 0.75}
