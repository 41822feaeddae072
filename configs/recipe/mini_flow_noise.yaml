# PPO with learned noise, on the default task and start.
defaults:
  - sampler: flow_noise
sampler:
  min_std: 0.2
  max_std: 0.5
algo:
  iterations: 40
