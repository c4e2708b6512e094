# @package _global_
# Several nodes of 8: set trainer.nnodes. Weights are sharded within a node, so only gradients cross the network.
actor_rollout_ref:
  actor:
    fsdp_config: {fsdp_size: "${trainer.n_gpus_per_node}"}
  ref:
    fsdp_config: {fsdp_size: "${trainer.n_gpus_per_node}"}
trainer: {nnodes: 2, n_gpus_per_node: 8}
