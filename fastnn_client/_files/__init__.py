"""Reading data files into examples."""
