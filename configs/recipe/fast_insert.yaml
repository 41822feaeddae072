# The peg insertion within 20,000 actions, or 33 minutes of a 10 Hz robot: DSRL, with many updates for each action.
defaults: [algo: dsrl, policy: mini_insert]
sim: {suite: insert}
algo:
  max_actions: 20000
  episodes: 12
  warmup_actions: 1500
  critic_only_updates: 500
  update_ratio: 1.0
  noise_bound: 4.0  # a head that has seen ten demonstrations answers only weakly to its noise
val: {episodes: 100, every: 10}
