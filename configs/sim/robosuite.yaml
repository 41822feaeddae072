# @package _global_
sim:
  _target_: vla_rl_sims.robosuite.RobosuiteConfig
# An episode takes seconds here, not milliseconds.
algo:
  episodes: 32
val:
  episodes: 10
