# π0.5's expert on one 24 GB GPU with 32 GiB of host memory. The memory is calculated (docs/benchmarks.md);
# the recipe has never run on a GPU.
defaults:
  - sim: libero
  - policy: pi05
policy:
  train: expert
  precision: bfloat16
  chunk: 10
  denoising_steps: 5
algo:
  minibatches: 6  # of up to 256 chunks
