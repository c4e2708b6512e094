# The after-sales agent on GPUs: FSDP2, vLLM, natural-language tickets.
defaults:
  - agent
  - _self_

ballast:
  domain:
    target: verl_plugins.recipes.aftersales:DOMAIN
    wording: natural
    disabled_tools: [book_repair]

trainer: {experiment_name: aftersales}
