# @package _global_
# verl's own trainer and loss, on the same tickets and Verifier.
ballast: {enable: false}
actor_rollout_ref:
  actor: {kl_loss_coef: 0.001}  # verl's default: Ballast's first beta is meant to fall
