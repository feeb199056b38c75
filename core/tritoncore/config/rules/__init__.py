"""The rules that a config must follow, one module for each subject."""
