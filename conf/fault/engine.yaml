# @package _global_
# The in-process engine samples with old or rounded weights: set one of these two.
ballast:
  cpu:
    server: {target: "verl_plugins.recipes.faults:DegradedServer", weight_lag: 0, weight_bits: null}
