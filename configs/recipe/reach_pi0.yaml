# A small pi0 from random weights: for collect, sft policy.train=full, and train, which trains the expert alone.
defaults: [policy: pi0_tiny]
sim: {suite: reach}
policy: {chunk: 1}
data: {episodes_per_task: 450}
expert: {imperfection: 3.0}
sft: {steps: 2400, batch_size: 64, learning_rate: 3.0e-3, weight_decay: 0.01}
sampler: {stochastic: all, noise: 0.6}
algo:
  iterations: 60
  anneal_iterations: 60
  episodes: 96
  ratio: denoising_step
  gamma: 0.9
  gae_lambda: 0.8
  epochs: 2
  target_kl: 0.2
  learning_rate: 6.0e-4
  final_learning_rate_scale: 0.2
  critic_learning_rate: 2.0e-3
  critic_epochs: 10
  critic_warmup: 2
  value_clip: null
  micro_batch: 256
eval: {episodes: 200}
val: {episodes: 100, every: 15}
