"""A success classifier: its labels, its training, and its use as an environment's reward."""
