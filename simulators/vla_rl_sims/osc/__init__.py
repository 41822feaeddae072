"""What `sim=libero` and `sim=robosuite` share: robosuite's Panda under a compiled operational-space controller."""
