# @package _global_
# The diagnosis, the shadow gap and the report. Training is as without it.
defaults:
  - /own_job
  - _self_

ballast:
  plugins: {monitors: true}
