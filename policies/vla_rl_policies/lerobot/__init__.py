"""What is true of every LeRobot checkpoint. Only `processors` and `library` import LeRobot."""
