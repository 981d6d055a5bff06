"""The fastnn command: parse, call, print."""
