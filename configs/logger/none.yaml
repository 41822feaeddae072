_target_: vla_rl.runs.loggers.NoLogger
