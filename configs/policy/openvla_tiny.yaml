# @package _global_
# Random weights earn no reward: this is a short trial of the set-up, not of learning.
defaults:
  - openvla
  - _self_
policy:
  _target_: vla_rl_policies.openvla.OpenVLATinyConfig
algo:
  iterations: 3
  episodes: 4
  critic_warmup: 1
  patience: null
  micro_batch: 128
sft:
  micro_batch: null
eval:
  episodes: 1
val:
  episodes: 0
