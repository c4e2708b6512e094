# The turns of logged conversations, on GPUs: set ballast.tickets.file to what `ballast tickets --from` wrote.
defaults:
  - agent
  - override verifier: next_action
  - _self_

ballast:
  domain:
    target: verl_plugins.from_logs.turns:make_domain
    options: {max_chars: 60000}  # a turn that comes later in its conversation is left out
  episode: {max_turns: 1, max_turn_tokens: 1024}
  router:
    # Draw calls as often as messages. Messages are commoner and train more often, so a policy would drift to talking.
    explore: 1.0
    reuse_steps: 0  # a turn is short beside its conversation, so training on it costs more than sampling it

data: {max_prompt_length: 28672, max_response_length: 2048}

actor_rollout_ref:
  actor:
    loss_agg_mode: seq-mean-token-mean  # a turn is one decision, so a long message must not outweigh a call
    ppo_max_token_len_per_gpu: 30720
  rollout: {n: 8}

trainer: {experiment_name: logs}
