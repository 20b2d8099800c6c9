"""What an operator can set, where it is read from, and the reference that is written from it."""
