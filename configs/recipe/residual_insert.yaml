# Residual RL on the peg insertion, within 100 minutes of a 10 Hz robot's actions. It needs no demonstrations.
defaults: [algo: residual, policy: mini_insert]
sim: {suite: insert}
val: {episodes: 100, every: 20}
