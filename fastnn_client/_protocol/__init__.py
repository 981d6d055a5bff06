"""What a client and a server say to each other: specs, calls, messages and outputs."""
