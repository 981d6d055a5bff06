"""Running examples through a served model, and scoring the results."""
