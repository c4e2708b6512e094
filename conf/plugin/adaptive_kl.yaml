# @package _global_
# The KL coefficient adapts, starting from the job's own.
defaults:
  - /own_job
  - _self_

ballast:
  plugins: {adaptive_kl: true}
