# Residual RL for a policy that worked until something shifted: 56 episodes look for an offset to its actions.
# It asks for little evidence: see docs/off_policy.md.
_target_: vla_rl.algorithms.ResidualConfig
iterations: 14
episodes: 4
base_episodes: 4
search_gains: false
search_proof: 1
