# @package _global_
sim:
  _target_: vla_rl_sims.tabletop_warp.TabletopWarpConfig
eval:
  episodes: 100
