# @package _global_
algo:
  _target_: vla_rl.algorithms.ppo_config.PPOConfig
sampler:
  _target_: vla_rl.sampling.flow_sde.FlowSDEConfig
