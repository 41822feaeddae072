# @package _global_
defaults:
  - override /algo: dppo
  - override /sampler: diffusion
  - _self_
policy:
  _target_: vla_rl_policies.diffusion.DiffusionPolicyConfig
# DPPO's settings for images.
sampler:
  noise: 0.1
algo:
  gamma: 0.999
  gae_lambda: 0.95
  epochs: 10
  learning_rate: 1.0e-5
  critic_learning_rate: 1.0e-3
  critic_warmup: 2
# LeRobot's settings.
sft:
  learning_rate: 1.0e-4
  batch_size: 8
  weight_decay: 1.0e-6
