# @package _global_
defaults:
  - override /sampler: tokens
  - _self_
policy:
  _target_: vla_rl_policies.mini.MiniTokenConfig
algo:
  ratio: token
  clip: 0.2
sampler:
  temperature: 0.5
sft:
  token_spread: 3.0
