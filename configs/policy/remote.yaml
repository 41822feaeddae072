# @package _global_
policy:
  _target_: vla_rl_policies.remote.RemoteConfig
