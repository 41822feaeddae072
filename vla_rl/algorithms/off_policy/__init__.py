"""Residual RL, DSRL, RLPD and OGPO: one replay, one critic and one loop, with four ways to act."""
