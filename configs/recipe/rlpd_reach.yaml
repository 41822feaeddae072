# RLPD from pixels and 20 demonstrations, with no starting policy. Run `collect` with it first, then `train`.
defaults: [algo: rlpd]
sim: {suite: reach, tasks: 0}
data: {path: data/rlpd_reach, episodes_per_task: 20}
algo: {max_actions: 12000, batch_size: 64, gamma: 0.9}
val: {episodes: 100, every: 10}
eval: {episodes: 200}
