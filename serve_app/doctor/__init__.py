"""`easel doctor`: whether this machine can serve a model, and if not, what to change."""
