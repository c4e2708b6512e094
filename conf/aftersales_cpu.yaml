# The after-sales agent on a CPU: a tiny Llama on a compact wording of the same tickets.
defaults:
  - aftersales
  - override backend: cpu
  - _self_

ballast:
  deterministic: true
  domain: {wording: compact}
  episode: {call_format: compact, tools_in: nowhere, max_turn_tokens: 16, generation_timeout_s: 300}
  thrift: {max_wasted_calls: 4}
  kl: {target: 0.2, min_beta: 0.005}
  router:
    explore: 0.3
    focus: 2
    hope: 0.4
    needs_success: true
    unlock_rate: 0.5  # a long stay at the second stage unlearns when to stop allocating
    # Each wave of refills takes as long as its longest episode.
    min_fill: 0.5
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
  actor: {ppo_mini_batch_size: 8, entropy_coeff: 0.015, optim: {lr: 3.0e-4}}

trainer: {experiment_name: aftersales_cpu, total_training_steps: 100, save_freq: 30}
