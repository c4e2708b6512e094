# tau2-bench retail on GPUs. Set ballast.domain.options.data_dir, ballast.customer.url and ballast.customer.model.
defaults:
  - agent
  - _self_

ballast:
  domain:
    target: verl_plugins.recipes.tau_retail:make_domain
    options: {data_dir: null, exact: false}
  episode: {max_turns: 50}
  shadow: {every: 10}

data: {train_batch_size: 16, max_prompt_length: 5120, max_response_length: 15360}

actor_rollout_ref:
  actor: {ppo_mini_batch_size: 16, ppo_max_token_len_per_gpu: 20480}
  rollout: {val_kwargs: {n: 4}}

trainer: {experiment_name: tau_retail, total_training_steps: 100, save_freq: 10}
