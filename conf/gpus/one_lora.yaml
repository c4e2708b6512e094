# @package _global_
# One 80 GB GPU. The reference policy is the same model with its adapter off.
actor_rollout_ref:
  model: {lora_rank: 32, lora_alpha: 32, target_modules: all-linear}
  actor:
    optim: {lr: 1.0e-5}
  rollout:
    gpu_memory_utilization: 0.5
    load_format: safetensors  # vLLM reads the base model itself, and only the adapter is sent
trainer: {nnodes: 1, n_gpus_per_node: 1}
