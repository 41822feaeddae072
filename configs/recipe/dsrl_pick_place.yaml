# DSRL: the frozen few-shot base, steered through its initial noise.
defaults: [algo: dsrl]
algo:
  max_actions: 100000
  episodes: 48
  update_ratio: 0.3
  noise_bound: 4.0  # a head that has seen one demonstration a task answers only weakly to its noise
val: {episodes: 50, every: 15}
