"""The network, as functions of a forward batch and weights."""
