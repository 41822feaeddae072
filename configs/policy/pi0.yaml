# @package _global_
policy:
  _target_: vla_rl_policies.pi0.Pi0Config
