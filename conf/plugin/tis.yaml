# @package _global_
# Truncated importance weights.
defaults:
  - /own_job
  - _self_

ballast:
  plugins: {tis: true}
