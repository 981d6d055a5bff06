"""The tasks on images."""
