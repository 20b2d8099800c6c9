"""Who runs in the next pass, and in which memory."""
