# @package _global_
defaults:
  - override /sampler: tokens
  - _self_
policy:
  _target_: vla_rl_policies.openvla.OpenVLAConfig
# VLA-RL's settings for PPO with LoRA.
sampler:
  temperature: 1.5
algo:
  ratio: token
  clip: 0.2
  epochs: 1
  gamma: 0.99
  gae_lambda: 0.95
  critic_warmup: 5
  learning_rate: 5.0e-6
  final_learning_rate_scale: 1.0
  critic_learning_rate: 5.0e-5
sft:
  learning_rate: 5.0e-4
  batch_size: 16
  micro_batch: 4
  weight_decay: 0.0
