"""Processors turn datasets into torch batches, and a model's outputs into answers."""
