# The after-sales agent on GPUs: FSDP2, vLLM, natural-language tickets.
defaults:
  - agent
  - _self_

ballast:
  domain:
    target: verl_plugins.recipes.aftersales:DOMAIN
    wording: natural
    disabled_tools: [book_repair]
  rollout: {end_doomed: true}
  router: {explore: 0.4}  # kinds that open alike pull on each other, so each needs a steady share

trainer: {experiment_name: aftersales}
