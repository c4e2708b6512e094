# What the recipes of the tiny model share. Each task sets only its rate, batch size and lengths.
defaults:
  - agent
  - override backend: cpu
  - _self_

ballast:
  deterministic: true
  episode: {call_format: compact, tools_in: nowhere, max_turn_tokens: 16, generation_timeout_s: 300}
  shadow: {every: 30}
  # Runs are short, and most tokens are certain, which keeps per-token KLs small.
  monitors: {path_every: 10, signal_every: 20, max_rollout_kl: 0.005}
  sft: {scratch: {}, lr: 3.0e-3}

data: {train_batch_size: 16}

actor_rollout_ref:
  model: {path: "runs/${trainer.experiment_name}_sft"}
  actor:
    ppo_mini_batch_size: 8
    ppo_epochs: 3
    entropy_coeff: 0.005
    ppo_max_token_len_per_gpu: 32768  # siblings in one micro-batch share their prefixes
    optim: {lr: 3.0e-4, lr_scheduler_type: cosine, min_lr_ratio: 0.1}
  rollout: {n: 8}

trainer: {total_training_steps: 100, save_freq: 30}
