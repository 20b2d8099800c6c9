"""The files of a checkpoint or an adapter: where they are, which count, and what they need. Nothing imports torch."""
