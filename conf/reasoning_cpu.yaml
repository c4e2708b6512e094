# Three kinds of question from reasoning-gym. `ballast sft --recipe reasoning_cpu` makes the start policy.
defaults:
  - tiny
  - override verifier: null
  - _self_

verifier:
  _target_: verl_plugins.recipes.reasoning.OwnScore

ballast:
  domain: {target: "verl_plugins.recipes.reasoning:DOMAIN"}
  tickets: {shadow: 600, test: 600, kinds: [short_sum, gcd, spell_backward]}
  episode: {max_turn_tokens: 10}
  sft: {flawed: true, tickets: 20000, epochs: 2}

data: {train_batch_size: 32, max_prompt_length: 64, max_response_length: 12}

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 16
    optim: {lr: 1.0e-4}

trainer: {experiment_name: reasoning_cpu}
