"""TypeSafe's System One: typed questions about some state, answered with probabilities."""
