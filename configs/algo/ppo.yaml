# @package _global_
algo:
  _target_: vla_rl.algorithms.PPOConfig
sampler:
  _target_: vla_rl.sampling.FlowSDEConfig
