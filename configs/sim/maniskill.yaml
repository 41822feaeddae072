# @package _global_
sim:
  _target_: vla_rl_sims.maniskill.ManiSkillConfig
