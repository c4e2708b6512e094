# @package _global_
# verl's own trainer and loss, replacing each group whose rewards are all the same.
defaults:
  - grpo
  - _self_

algorithm:
  filter_groups: {enable: true}
