"""What a request feeds the model next, and when its tokens are final."""
