"""Faster paths for a CPU, in torch."""
