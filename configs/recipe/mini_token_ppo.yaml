# Token-level PPO on mini's token head, on the default task.
defaults:
  - policy: mini_token
algo:
  iterations: 40
