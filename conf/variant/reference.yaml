# @package _global_
# Whole groups and no replay, as by default, but each batch is filled and trains once, and a stage opens later.
ballast:
  router: {trained_rollouts: null, replay_share: 0, min_fill: 1, unlock_rate: 0.75, reuse_steps: 0}
