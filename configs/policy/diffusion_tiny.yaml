# @package _global_
# Random weights earn no reward: this is a short trial of the set-up. recipe=reach_diffusion makes it learn.
defaults:
  - diffusion
  - _self_
policy:
  _target_: vla_rl_policies.diffusion.DiffusionTinyConfig
algo:
  iterations: 3
  episodes: 4
  critic_warmup: 1
  patience: null
  micro_batch: 16
eval:
  episodes: 1
val:
  episodes: 0
