"""One suite of checks for every simulator."""
