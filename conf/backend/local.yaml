# @package _global_
# The in-process engine, without vLLM: on one GPU in bfloat16 if the machine has one, and otherwise as `cpu`.
defaults:
  - cpu
  - _self_

ballast:
  cpu: {use_gpu: true}
