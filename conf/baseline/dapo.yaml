# @package _global_
# verl's own loss and order of tasks, replacing each group whose rewards are all the same.
defaults:
  - routed_grpo
  - _self_

ballast:
  router:
    enable: false
    group_filter: {_target_: verl_plugins.routing.filters.RewardsDiffer}
