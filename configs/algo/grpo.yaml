_target_: vla_rl.algorithms.GRPOConfig
