# RL on real LIBERO with no GPU: mini, from one scripted demonstration of each libero_object task.
defaults: [sim: libero, policy: mini]
sim:
  suite: libero_object
  tasks: [3, 4]  # the two on which the base does worst on val
  physics: lean
  renderer: fast
  image_size: 64
  slots: 40
algo:
  iterations: 20
  anneal_iterations: 30
  episodes: 48
  critic_warmup: 2
  gae_lambda: 0.8
  learning_rate: 4.0e-5  # at the default, the first step already passes algo.target_kl
val: {episodes: 25, every: 10}
