_target_: vla_rl.runs.Wandb
