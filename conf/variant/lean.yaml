# @package _global_
# Trains on the best and the worst of groups that have a success, fresh or replayed.
ballast:
  router:
    trained_rollouts: 2
    replay_share: 0.25
    needs_success: always
    min_fill: 0.3
    budget: 2.5
