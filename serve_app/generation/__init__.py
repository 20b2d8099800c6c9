"""A conversation in, events out, over a backend that yields blocks."""
