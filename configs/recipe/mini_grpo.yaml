# GRPO with Flow-SDE, on the default task and start. With no critic, it needs more episodes than PPO.
defaults:
  - algo: grpo
algo:
  iterations: 100
  anneal_iterations: 100
  sampling_rounds: 2
  learning_rate: 2.0e-4
