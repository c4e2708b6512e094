# The after-sales agent on a CPU: a tiny Llama on a compact wording of the same tickets.
defaults:
  - aftersales_tiny
  - _self_

ballast:
  rollout: {share_turns: true, end_doomed: true, max_wasted_calls: 2}

trainer: {experiment_name: aftersales_cpu, total_training_steps: 60}
