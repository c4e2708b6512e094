# The turns of logged conversations on a CPU, with a small real model.
defaults:
  - logs
  - smollm
  - override backend: cpu
  - _self_

ballast:
  deterministic: true  # a step's rollouts are then one batch
  domain:
    options: {max_chars: 16000}  # with the tools and a turn, this fits the model's 8,192 tokens
  episode: {max_turn_tokens: 256}
  sft: {batch_size: 1, lr: 3.0e-4}

data: {train_batch_size: 16, max_prompt_length: 7936, max_response_length: 256}

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 8
    ppo_max_token_len_per_gpu: 4096  # a long prompt with all its rollouts, or each would compute it again
    optim: {lr: 5.0e-5}

trainer: {experiment_name: logs_cpu, total_training_steps: 14, val_before_train: false, save_freq: 2}
