# @package _global_
# Loads the policy/ folder of a run of algo=residual, dsrl or rlpd. Giving that as policy.path makes this choice.
policy:
  _target_: vla_rl.algorithms.OffPolicyResultConfig
