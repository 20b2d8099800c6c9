"""Time the candidates of kernels/tiles.toml on this card, once, and keep those that win."""
