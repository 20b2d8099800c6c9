"""Who runs in the next pass, and in which pages. It deals in integers, and neither holds nor imports a tensor."""
