# @package _global_
# πRL's settings for a flow expert on a frozen VLM.
sampler:
  stochastic: one
  noise: 0.5
algo:
  ratio: chunk
  clip: 0.2
  value_clip: 0.2
  target_kl: null
  epochs: 4
  critic_epochs: 4
  gamma: 0.99
  gae_lambda: 0.95
  learning_rate: 5.0e-6
  final_learning_rate_scale: 1.0
  critic_learning_rate: 1.0e-4
sft:
  learning_rate: 2.5e-5
  batch_size: 4
  weight_decay: 0.0
