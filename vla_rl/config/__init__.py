"""Turn `key=value` arguments into typed settings. Start reading at `settings.py`."""
