# @package _global_
defaults:
  - _flow_expert
  - _self_
policy:
  _target_: vla_rl_policies.pi0.Pi0Config
# RLinf's quick-start settings: a smaller batch than the paper's, and so a lower learning rate.
algo:
  episodes: 64
  minibatches: 11  # of up to 256 chunks on LIBERO-Spatial
  learning_rate: 1.0e-6
  normalise_length: true
algo_by_sampler:
  # Every denoising step is stochastic, so one ratio for the chunk would be clipped far too soon.
  flow_noise: {ratio: denoising_step, entropy_weight: 0.005}
