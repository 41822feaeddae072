"""openpi's PyTorch checkpoints, read as LeRobot's would be and written back in their own layout."""
