# @package _global_
# What every plugin shares on a user's own job: the KL coefficient is the job's, unless ballast.kl.beta is set.
defaults:
  - /ballast
  - _self_

ballast:
  router: {reuse_steps: 0}  # the job has chosen how many updates a batch gets
  kl:
    beta: ${ballast_job_kl:}
    adaptive: ${ballast_positive:${.beta}}
    max_beta: ${ballast_ceiling:0.5,${.beta}}
