_target_: vla_rl.algorithms.OGPOConfig
