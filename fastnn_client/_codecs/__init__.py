"""Neutral values to and from HTTP bodies and protobuf. No I/O."""
