"""Block diffusion on one replica. It knows tokens, not HTTP, and needs only torch, transformers and accelerate."""
