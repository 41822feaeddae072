_target_: vla_rl.sampling.FlowSDEConfig
