"""This client beside its peers, against a real Triton. Run `scripts/benchmark`."""
