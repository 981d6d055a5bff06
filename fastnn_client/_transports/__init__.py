"""Moving bytes. Foreign exceptions are translated here and go no further."""
