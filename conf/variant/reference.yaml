# @package _global_
# Whole groups and no replay, as by default, but each batch is filled and trains once, a stage opens later,
# and the policy is held closer to its start.
ballast:
  router: {trained_rollouts: null, replay_share: 0, min_fill: 1, unlock_rate: 0.75, reuse_steps: 0}
  kl: {target: 0.1}
