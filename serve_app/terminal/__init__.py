"""What the `easel` command shows."""
