"""An evaluation's report: as a table, as JSON and as a page."""
