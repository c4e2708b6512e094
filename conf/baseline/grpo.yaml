# @package _global_
# verl's own trainer and loss, on the same tickets and Verifier.
ballast: {enable: false}
actor_rollout_ref:
  # Tuned on aftersales_cpu. With that recipe's own entropy bonus, episodes grow without end.
  actor: {kl_loss_coef: 0.02, entropy_coeff: 0.005}
