"""The tasks on speech."""
