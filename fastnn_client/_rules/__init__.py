"""Every decision about a batch or a failure, for both protocols. No I/O."""
