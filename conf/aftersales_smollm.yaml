# The after-sales agent on a CPU, with a real model on plain English. `make demo-real` runs all of it.
defaults:
  - agent
  - smollm
  - override backend: cpu
  - _self_

ballast:
  domain:
    target: verl_plugins.recipes.aftersales:DOMAIN
    wording: natural
    disabled_tools: [book_repair]
  tickets:
    kinds: [cancel_order, change_address, damaged_refund, return_exchange, partial_shipment, must_refuse, needs_human]
    shadow: 32
    test: 352  # 308 of those kinds
  episode: {max_turn_tokens: 128}
  rollout: {max_wasted_calls: 3}
  sft:
    flawed: true
    tickets: 1680
    # The most go to the kinds that turn on a number. A partial shipment is three times as long as the others.
    repeats: {cancel_order: 0.5, change_address: 0.75, return_exchange: 0.8, partial_shipment: 0.35, needs_human: 0.8}
    batch_size: 6
    lr: 4.0e-4

data: {train_batch_size: 4, max_prompt_length: 1024, max_response_length: 2048}

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 4
    ppo_max_token_len_per_gpu: 1024
    optim: {lr: 3.0e-5}

trainer: {experiment_name: aftersales_smollm, total_training_steps: 8, val_before_train: false, save_freq: 2}
