# Your own domain, on GPUs: set ballast.domain.target and ballast.tickets.file.
defaults:
  - ballast_grpo
  - sandbox
  - verifier: state
  - backend: gpu
  - _self_

data: {train_batch_size: 64, max_prompt_length: 3072, max_response_length: 4096}

actor_rollout_ref:
  model: {path: Qwen/Qwen3-4B-Instruct-2507}
  actor: {ppo_mini_batch_size: 32, entropy_coeff: 0.001, optim: {lr: 1.0e-6}}

trainer: {experiment_name: agent, total_training_steps: 300, save_freq: 25}
