# πRL's settings for π0.5 on LIBERO-Spatial, from its few-shot checkpoint. Never run at full size with vla-rl.
# Unlike the paper, it trains on fresh layouts and not on the official test states.
defaults:
  - sim: libero
  - policy: pi05
sim:
  suite: libero_spatial
policy:
  path: RLinf/RLinf-Pi05-LIBERO-SFT
  chunk: 5
  denoising_steps: 3
algo:
  episodes: 512
  epochs: 1
  minibatches: 11  # of up to 2,048 chunks
  learning_rate: 5.0e-6
  critic_warmup: 0
