# @package _global_
defaults:
  - pi0
  - _self_
policy:
  _target_: vla_rl_policies.pi0.Pi05Config
