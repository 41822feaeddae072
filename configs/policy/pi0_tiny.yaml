# @package _global_
# Random weights earn no reward: this is a short trial of the set-up, not of learning.
defaults:
  - _flow_expert
  - _self_
policy:
  _target_: vla_rl_policies.pi0.Pi0TinyConfig
algo:
  iterations: 3
  episodes: 4
  critic_warmup: 1
  patience: null
  micro_batch: 32
eval:
  episodes: 1
val:
  episodes: 0
