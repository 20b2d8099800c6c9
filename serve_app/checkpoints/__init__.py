"""Find and check checkpoints and adapters, without torch. Start at checkpoint.py."""
