# @package _global_
# One clipped ratio for each tool call.
defaults:
  - /own_job
  - _self_

ballast:
  plugins: {call_ratio: true}
