# @package _global_
# The reward comes from the verifier that `+verifier=NAME` chooses.
defaults:
  - /own_job
  - _self_

ballast:
  plugins: {verifier: true}
