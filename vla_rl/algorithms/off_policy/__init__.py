"""Residual RL, DSRL and RLPD: one replay, one critic and one loop, with three ways to act."""
