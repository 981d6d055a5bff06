"""Files of predictions: writing them, reading them back, and telling which run made them."""
