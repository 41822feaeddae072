_target_: vla_rl.runs.NoLogger
