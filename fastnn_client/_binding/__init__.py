"""Fitting a batch to a model: matching names, casting, shaping and splitting. No I/O."""
