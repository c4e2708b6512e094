# The after-sales agent on a CPU: a tiny Llama on a compact wording of the same tickets.
defaults:
  - aftersales_tiny
  - _self_

ballast:
  rollout: {share_turns: true, max_wasted_calls: 2}
  router:
    # Ranking a long order's failures teaches the safest way to fail, and the kind then never succeeds.
    needs_success: always
    # A rare branch, such as a refund over the limit, is otherwise lost to the common one that opens like it.
    replay_share: 0.25
    # Late in a run few groups train, so draw the kinds that still fail, and fewer of the rest.
    failure_weight: 0.4
    priority_exponent: 2
    explore: 0.3
    budget: 2.5
    min_fill: 0.3
    shrink_short: true
    reuse_steps: 0  # the settings above were tuned without reuse
  kl: {target: 0.1}  # the pull to the start policy keeps rare branches alive

actor_rollout_ref:
  actor: {entropy_coeff: 0.015}

trainer: {experiment_name: aftersales_cpu, total_training_steps: 80}
