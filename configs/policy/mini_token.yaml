# @package _global_
defaults:
  - override /sampler: tokens
  - _self_
policy:
  _target_: vla_rl_policies.mini.MiniTokenConfig
algo:
  ratio: token
