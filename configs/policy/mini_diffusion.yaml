# @package _global_
defaults:
  - override /algo: dppo
  - override /sampler: diffusion
  - _self_
policy:
  _target_: vla_rl_policies.mini.MiniDiffusionConfig
