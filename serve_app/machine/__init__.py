"""What a machine has, and whether that can serve a checkpoint. Nothing here imports torch or creates a CUDA context."""
