"""Tensor parallelism: the processes of one replica, and what passes between them."""
