"""Easel: a server for DiffusionGemma."""
