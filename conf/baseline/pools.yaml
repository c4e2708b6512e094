# @package _global_
# verl's own loss on every group, drawing tasks by their latest mean reward as prime-rl's difficulty pools do.
defaults:
  - grpo
  - _self_

ballast:
  enable: true
  plugins: {adaptive_kl: false, tis: false, call_ratio: false}
  kl: {beta: 0.02}
  rollout: {share_turns: false, end_doomed: false, max_wasted_calls: null}
  advantage: {favour_hard: 0}
  router:
    sampler: {_target_: verl_plugins.routing.samplers.DifficultyPools, seed: "${ballast.seed}"}
    group_filter: {_target_: verl_plugins.routing.filters.KeepAll}
