"""The reports of evaluations and load tests: as tables, JSON, Markdown and pages."""
