# πRL's settings for π0 on LIBERO-Spatial, from its few-shot checkpoint. Never run at full size with vla-rl.
# Unlike the paper, it trains on fresh layouts and not on the official test states.
defaults:
  - sim: libero
  - policy: pi0
sim:
  suite: libero_spatial
policy:
  path: RLinf/RLinf-Pi0-LIBERO-Spatial-Object-Goal-SFT
  chunk: 5
  denoising_steps: 4
algo:
  episodes: 512
  minibatches: 11  # of up to 2,048 chunks
  learning_rate: 5.0e-6
  critic_warmup: 0
