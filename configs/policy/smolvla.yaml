# @package _global_
# πRL's settings for π0 serve here too: both are flow experts on a frozen VLM.
defaults:
  - pi0
  - _self_
policy:
  _target_: vla_rl_policies.smolvla.SmolVLAConfig
# LeRobot's rate.
sft:
  learning_rate: 1.0e-4
