"""From `key=value` arguments to typed settings."""
