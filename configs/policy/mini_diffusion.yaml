# @package _global_
defaults:
  - override /algo: dppo
  - override /sampler: diffusion
  - _self_
policy:
  _target_: vla_rl_policies.mini.MiniDiffusionConfig
sampler:
  noise: 0.2
algo:
  clip: 0.03
  first_step_clip: 0.01
