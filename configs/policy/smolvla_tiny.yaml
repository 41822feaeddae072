# @package _global_
# Random weights earn no reward: this is a short trial of the set-up, not of learning.
defaults:
  - pi0_tiny
  - _self_
policy:
  _target_: vla_rl_policies.smolvla.SmolVLATinyConfig
