"""From a checkpoint's files to weights on their devices."""
