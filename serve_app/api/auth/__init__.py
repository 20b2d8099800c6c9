"""API keys, and the file that lists them."""
