"""The HDF5 layouts of LIBERO, robomimic, ManiSkill and Isaac Lab."""
