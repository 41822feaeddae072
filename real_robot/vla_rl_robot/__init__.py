"""What stands between a policy and a real arm. All of it is private."""
