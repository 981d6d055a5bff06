"""The clients: shells that wait for what the rules and transports do."""
