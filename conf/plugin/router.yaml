# @package _global_
# The router chooses the tasks, and the groups that train.
defaults:
  - /own_job
  - _self_

ballast:
  plugins: {router: true}
