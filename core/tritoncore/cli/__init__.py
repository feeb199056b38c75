"""The `tritoncore` command."""
