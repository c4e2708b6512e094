# The after-sales task for the tiny model, with the library's defaults. `aftersales_cpu` adds cheaper episodes.
defaults:
  - tiny
  - _self_

ballast:
  domain:
    target: verl_plugins.recipes.aftersales:DOMAIN
    wording: compact
    disabled_tools: [book_repair]
  sft:
    flawed: true
    tickets: 20000
    repeats: {partial_shipment: 2, damaged_refund: 3, return_exchange: 2, must_refuse: 3, needs_human: 4}

data: {max_prompt_length: 32, max_response_length: 400}

actor_rollout_ref:
  model: {path: "${ballast_file:recipes/aftersales/start_policy}"}

trainer: {experiment_name: aftersales_tiny}
