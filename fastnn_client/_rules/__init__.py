"""Binding, casting and splitting batches, and which failures to retry. No I/O."""
