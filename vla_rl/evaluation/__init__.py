"""Episode plans, statistics and the report."""
