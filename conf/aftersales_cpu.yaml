# The after-sales agent on a CPU: a tiny Llama on a compact wording of the same tickets, with settings tuned for it.
defaults:
  - aftersales_tiny
  - _self_

ballast:
  rollout: {share_turns: true, end_doomed: true, max_wasted_calls: 2}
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

trainer: {experiment_name: aftersales_cpu}
