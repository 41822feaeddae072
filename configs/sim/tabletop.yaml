# @package _global_
sim:
  _target_: vla_rl_sims.tabletop.TabletopConfig
eval:
  episodes: 100
