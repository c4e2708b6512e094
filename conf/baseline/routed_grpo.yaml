# @package _global_
# The router alone, with the loss and the KL of `grpo`. `dapo` and `pools` put their own parts in its place.
defaults:
  - grpo
  - _self_

ballast:
  enable: true
  plugins: {adaptive_kl: false, tis: false, call_ratio: false}
  kl: {beta: 0.02}
  rollout: {share_turns: false, end_doomed: false, max_wasted_calls: null}
  router: {min_fill: 1, budget: 4, shrink_short: false, replay_share: 0, reuse_steps: 0}
