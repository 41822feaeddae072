# A small OpenVLA on `reach`, token by token: for `collect`, then `sft policy.train=full`, then `train`.
defaults:
  - policy: openvla_tiny
sim: {suite: reach}
policy: {train: full}
data: {episodes_per_task: 400}
expert: {imperfection: 1.0}
sft: {steps: 650, batch_size: 32, learning_rate: 2.0e-3, weight_decay: 0.1, token_spread: 20}
sampler: {temperature: 1.0}
algo:
  iterations: 60
  episodes: 96
  epochs: 2
  minibatches: 8
  learning_rate: 3.0e-4
  anneal_iterations: 60
  final_learning_rate_scale: 0.3
  gamma: 0.9
  gae_lambda: 0.7
  critic_warmup: 2
  critic_learning_rate: 2.0e-3
eval: {episodes: 100}
val: {episodes: 50, every: 10}
