_target_: vla_rl.rewards.RewardConfig
