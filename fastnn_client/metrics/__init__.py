"""Accumulators behind the default score of each task."""
