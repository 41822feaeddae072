"""`runtime=ray`. Importing any module here needs Ray."""
