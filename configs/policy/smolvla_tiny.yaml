# @package _global_
# The same short trial of the set-up.
defaults:
  - pi0_tiny
  - _self_
policy:
  _target_: vla_rl_policies.smolvla.SmolVLATinyConfig
