# @package _global_
defaults:
  - override /algo: grpo
  - override /sampler: tokens
  - _self_
policy:
  _target_: vla_rl_policies.openvla.OFTConfig
# SimpleVLA-RL's settings, with RLinf's learning rate for adapters.
sampler:
  temperature: 1.6
algo:
  ratio: token
  clip: 0.2
  clip_high: 0.28
  epochs: 1
  learning_rate: 1.0e-4
  final_learning_rate_scale: 1.0
sft:
  learning_rate: 5.0e-4
  batch_size: 16
  micro_batch: 4
  weight_decay: 0.0
