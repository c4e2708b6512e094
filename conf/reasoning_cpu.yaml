# Six kinds of question from reasoning-gym. `ballast sft --recipe reasoning_cpu` makes the start policy.
defaults:
  - tiny
  - override verifier: null
  - _self_

verifier:
  _target_: verl_plugins.recipes.reasoning.OwnScore

ballast:
  domain: {target: "verl_plugins.recipes.reasoning:DOMAIN"}
  tickets: {shadow: 600, test: 600}
  episode: {max_turn_tokens: 10}
  sft: {tickets: 12000, epochs: 3}

data: {train_batch_size: 32, max_prompt_length: 64, max_response_length: 12}

actor_rollout_ref:
  actor: {ppo_mini_batch_size: 16}

trainer: {experiment_name: reasoning_cpu}
