# @package _global_
# A prefix that rows share is computed once in the old, reference and training passes.
defaults:
  - /own_job
  - _self_

ballast:
  plugins: {shared_prefix: true}
