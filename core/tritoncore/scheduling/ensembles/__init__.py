"""Models that are made of calls to other models."""
