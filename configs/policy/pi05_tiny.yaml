# @package _global_
defaults:
  - pi0_tiny
  - _self_
policy:
  _target_: vla_rl_policies.pi0.Pi05TinyConfig
