# A small OpenVLA on `reach`, token by token: for `collect`, then `sft policy.train=full`, then `train`.
defaults:
  - policy: openvla_tiny
sim: {suite: reach}
policy: {train: full}
data: {episodes_per_task: 150}
expert: {imperfection: 1.0}
sft: {steps: 900, batch_size: 32, learning_rate: 2.0e-3, weight_decay: 0.1, token_spread: 25}
sampler: {temperature: 0.7}
algo:
  iterations: 100
  episodes: 128
  epochs: 2
  minibatches: 8
  learning_rate: 2.5e-4
  anneal_iterations: 100
  final_learning_rate_scale: 0.4
  gamma: 0.9
  gae_lambda: 0.7
  critic_warmup: 2
  critic_learning_rate: 2.0e-3
eval: {episodes: 100}
val: {episodes: 50, every: 10}
