"""Running a real Triton on this machine, without Docker."""
