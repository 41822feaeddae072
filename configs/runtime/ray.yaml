_target_: vla_rl.distributed.RayRuntime
