# SimpleVLA-RL's settings for OpenVLA-OFT on LIBERO-Spatial, from its one-shot checkpoint. Never run at full
# size with vla-rl. Unlike the paper, it trains on fresh layouts, and adapters (at RLinf's rate) to fit one GPU.
defaults:
  - sim: libero
  - policy: openvla_oft
sim:
  suite: libero_spatial
  slots: 32
policy:
  path: Haozhan72/Openvla-oft-SFT-libero-spatial-traj1
  train: lora
algo:
  episodes: 512  # 64 groups of 8
  minibatches: 4  # of 128 episodes
  sampling_rounds: 10
  normalise_length: false
  dual_clip: null
  target_kl: null
