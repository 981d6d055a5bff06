"""Text and speech from streaming models."""
