# SimpleVLA-RL's settings for OpenVLA-OFT on LIBERO-Spatial, from the suite's one-shot checkpoint. Never run at full
# size with vla-rl. Unlike the paper, it trains on fresh layouts, and adapters (at RLinf's LoRA rate) to fit one GPU.
defaults:
  - sim: libero
  - policy: openvla_oft
sim:
  suite: libero_spatial
  max_steps: 512  # as in SimpleVLA-RL and RLinf; the standard limit is 220
policy:
  train: lora
algo:
  episodes: 512  # 64 groups of 8
  minibatches: 4  # of 128 episodes
  sampling_rounds: 10
  dual_clip: null
  target_kl: null
