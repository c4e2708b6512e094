# The after-sales agent on a CPU: a tiny Llama on a compact wording of the same tickets.
defaults:
  - aftersales
  - override backend: cpu
  - _self_

ballast:
  deterministic: true
  domain: {wording: compact}
  episode: {call_format: compact, tools_in: nowhere, max_turn_tokens: 16, generation_timeout_s: 300}
  rollout: {max_wasted_calls: 2}
  kl:
    target: 0.2
    min_beta: ${ballast_floor:0.02,${ballast.kl.beta}}  # or the first beta, if that is set lower
  advantage: {favour_hard: 0.5}
  router:
    explore: 0.3
    priority_exponent: 2
    failure_weight: 0.4
    needs_success: always
    unlock_rate: 0.5  # a long stay at the second stage unlearns when to stop allocating
    # Each wave of refills takes as long as its longest episode.
    min_fill: 0.3
    budget: 2.5
    shrink_short: true
  shadow: {every: 30}
  # Runs are short, and most tokens are certain, which keeps per-token KLs small.
  monitors: {path_every: 10, signal_every: 20, max_rollout_kl: 0.005}
  sft:
    scratch: {}
    flawed: true
    tickets: 20000
    repeats: {partial_shipment: 2, damaged_refund: 3, return_exchange: 2, must_refuse: 3, needs_human: 4}
    epochs: 1
    lr: 3.0e-3

data: {train_batch_size: 16, max_prompt_length: 32, max_response_length: 400}

actor_rollout_ref:
  model: {path: "${ballast_file:recipes/aftersales/start_policy}"}
  actor:
    ppo_mini_batch_size: 8
    ppo_epochs: 3
    entropy_coeff: 0.015
    ppo_max_token_len_per_gpu: 32768  # siblings in one micro-batch share their prefixes
    optim: {lr: 3.0e-4, lr_scheduler_type: cosine, min_lr_ratio: 0.1}
  rollout: {n: 8}  # shared turns make a sibling cheap

trainer: {experiment_name: aftersales_cpu, total_training_steps: 100, save_freq: 30}
