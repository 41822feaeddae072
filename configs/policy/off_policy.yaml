# @package _global_
# What algo=residual, dsrl and rlpd leave in policy/. Its policy.path makes this choice by itself.
policy:
  _target_: vla_rl.algorithms.OffPolicyResultConfig
