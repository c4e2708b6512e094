# The sum of the environment's own rewards, mapped from [low, high].
_target_: verl_plugins.verifiers.environment.EnvironmentVerifier
low: 0
high: 1
