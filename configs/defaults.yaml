# Later groups win. A key that no file sets has the default of the dataclass that `_target_` names.
defaults:
  - algo: ppo
  - sim: tabletop
  - policy: mini
  - logger: none
