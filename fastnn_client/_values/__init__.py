"""The errors, specs and messages that every layer shares."""
