# @package _global_
# Random weights earn no reward: this is a short trial of the set-up, not of learning.
defaults:
  - openvla_oft
  - _self_
policy:
  _target_: vla_rl_policies.openvla.OFTTinyConfig
algo:
  iterations: 3
  episodes: 4
  group_size: 2
  min_group_success: 0.0
  patience: null
  learning_rate: 2.0e-5
  micro_batch: 128
sft:
  micro_batch: null
eval:
  episodes: 1
val:
  episodes: 0
