# @package _global_
# One node of 8: the GPU recipes' default.
trainer: {nnodes: 1, n_gpus_per_node: 8}
