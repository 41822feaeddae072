"""Choosing the episodes that score a policy, playing them, and the statistics of the results."""
