# PPO with DPPO's objective (Ren et al., 2024). Its ratios are means over coordinates, hence the small clips.
_target_: vla_rl.algorithms.PPOConfig
ratio: denoising_step
average_coordinates: true
clip: 0.01
first_step_clip: 0.001
denoising_discount: 0.99
dual_clip: null
target_kl: null
