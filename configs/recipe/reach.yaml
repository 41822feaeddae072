# A first run that takes seconds: move above the named cube.
sim:
  suite: reach
algo:
  iterations: 20
  anneal_iterations: 20
val:
  every: 5
