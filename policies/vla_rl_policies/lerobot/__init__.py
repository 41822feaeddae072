"""What LeRobot's families share. Only `network`, `processors` and `policy` import LeRobot when they are imported."""
