"""From a model's output to actions and their likelihood."""
