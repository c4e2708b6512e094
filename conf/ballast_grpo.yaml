# What every recipe shares: critic-free GRPO, K = 4, KL in the loss.
defaults:
  - ppo_trainer
  - ballast
  - optional engine: ${model_engine}
  - _self_

hydra:
  run: {dir: "${trainer.default_local_dir}"}

ballast:
  plugins: {recipe: true}  # every plugin that fits, and the router without fail

algorithm: {adv_estimator: grpo}
critic: {enable: false}
data: {seed: "${ballast.seed}", dataloader_num_workers: 0}

actor_rollout_ref:
  actor:
    use_kl_loss: true
    kl_loss_coef: ${ballast.kl.beta}
    use_dynamic_bsz: true
    checkpoint: {save_contents: [model, optimizer, extra, hf_model], load_contents: [model, optimizer, extra]}
  rollout:
    n: 4
    seed: ${ballast.seed}
    tensor_model_parallel_size: 1
    val_kwargs: {temperature: 1.0, do_sample: true}

trainer:
  project_name: ballast
  default_local_dir: runs/${trainer.experiment_name}
  logger: [console]
  test_freq: ${ballast.shadow.every}
  total_epochs: 1000000  # total_training_steps ends a run
  max_actor_ckpt_to_keep: 2
