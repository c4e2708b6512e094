# @package _global_
# verl's own trainer and loss, drawing tasks by their latest mean reward as prime-rl's difficulty pools do.
defaults:
  - grpo
  - _self_

trainer:
  v1: {trainer_mode: difficulty_pools}
