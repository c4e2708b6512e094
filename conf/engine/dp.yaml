# @package _global_
# What the recipes set only for verl's FSDP engine. Other values of `model_engine` do not have these keys.
actor_rollout_ref:
  actor:
    strategy: fsdp2
    entropy_checkpointing: true  # the entropy would keep several tensors of the logits' size
  ref:
    fsdp_config: {param_offload: true}
