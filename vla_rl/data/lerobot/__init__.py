"""LeRobot's dataset formats, read and written without importing LeRobot."""
