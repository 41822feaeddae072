# Later groups win. A key that no file sets has the default of the dataclass that `_target_` names.
defaults:
  - algo: ppo
  - sampler: flow_sde
  - sim: tabletop
  - policy: mini
  - robot: null
  - reward: success
  - logger: none
  - runtime: local
