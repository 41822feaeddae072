# For a policy that worked until something shifted, such as a camera: 56 episodes look for an offset to its actions.
# It asks for less evidence than algo=residual alone, so where nothing has shifted it may cost a point or two.
defaults: [algo: residual]
algo: {iterations: 14, episodes: 4, base_episodes: 4, search_gains: false, search_proof: 1}
