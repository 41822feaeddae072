# DPPO on mini's diffusion head, on the default task.
defaults:
  - policy: mini_diffusion
algo:
  iterations: 40
