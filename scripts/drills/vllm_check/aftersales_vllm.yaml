# aftersales_cpu, with verl's own vLLM server, client and agent workers in place of Ballast's CPU ones.
defaults:
  - aftersales_cpu
  - _self_

ballast:
  deterministic: false
  cpu: {fork_workers: false}
  tickets: {train: 400, shadow: 16}
  tis: {level: tool_call}

data: {train_batch_size: 4}

actor_rollout_ref:
  actor: {ppo_mini_batch_size: 2, optim: {lr: 5.0e-4}}
  rollout:
    name: vllm
    temperature: 0.8  # so that log-probs taken before the temperature would show
    dtype: float32
    enforce_eager: true
    free_cache_engine: false  # vLLM cannot sleep on a CPU
    max_model_len: 432
    max_num_seqs: 64
    max_num_batched_tokens: 1024
    gpu_memory_utilization: 0.1
    agent: {num_workers: 2, agent_loop_manager_class: null}
    checkpoint_engine: {update_weights_bucket_megabytes: 16}
    enable_sleep_mode: false
    engine_kwargs:
      vllm: {worker_extension_cls: cpu_weights.CpuWeights, block_size: 32}

trainer: {experiment_name: aftersales_vllm, total_training_steps: 2}

ray_kwargs:
  ray_init:
    runtime_env:
      env_vars: {VLLM_CPU_KVCACHE_SPACE: "1", VLLM_CPU_OMP_THREADS_BIND: nobind}
