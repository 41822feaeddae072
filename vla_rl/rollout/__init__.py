"""Running episodes. Simulator workers import this package, so it imports nothing itself."""
