# @package _global_
defaults:
  - override /sampler: gaussian
  - _self_
policy:
  _target_: vla_rl_policies.openvla.OFTL1Config
algo:
  ratio: action
  clip: 0.2
  epochs: 4
  gamma: 0.99
  gae_lambda: 0.95
  learning_rate: 5.0e-6
  final_learning_rate_scale: 1.0
  critic_learning_rate: 1.0e-4
sft:
  learning_rate: 5.0e-4
  batch_size: 16
  micro_batch: 4
  weight_decay: 0.0
