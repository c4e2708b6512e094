# A single-turn job on stock verl parquet files: set data.train_files and data.val_files.
defaults:
  - ballast_grpo
  - verifier: math
  - variant/reward_function
  - backend: gpu
  - _self_

ballast:
  router: {reuse_steps: 0}  # over thousands of tokens, a reused answer's importance weight may fall to nothing

data: {train_batch_size: 256, max_prompt_length: 1024, max_response_length: 4096}

actor_rollout_ref:
  model: {path: Qwen/Qwen3-4B-Instruct-2507}
  actor: {ppo_mini_batch_size: 64, optim: {lr: 1.0e-6}}

reward: {num_workers: 8}

trainer: {experiment_name: math, total_training_steps: 300, save_freq: 25}
