"""The HDF5 layouts of LIBERO, robomimic and ManiSkill."""
