# A small Diffusion Policy from random weights: for collect, sft policy.train=full, and train.
# It reads no instruction, so it gets one task. The other cubes are still there, and distract.
# Many shaky demonstrations teach the encoder to see, and leave RL a tremor to remove.
defaults: [policy: diffusion_tiny]
sim: {suite: reach, tasks: 0}
data: {episodes_per_task: 400}
expert: {imperfection: 3.0}
sft: {steps: 1200, batch_size: 32, learning_rate: 2.0e-3, weight_decay: 0.01}
algo:
  iterations: 40
  anneal_iterations: 40
  episodes: 64
  critic_warmup: 2
  gamma: 0.95
  gae_lambda: 0.8
  epochs: 3
  learning_rate: 2.0e-4
  clip: 0.05
  first_step_clip: 0.01
  micro_batch: 1024
eval: {episodes: 200}
val: {episodes: 100, every: 10}
