"""Writing checkpoints and modules as Triton model folders."""
