"""The GPU kernels. Each has a torch reference in the package above."""
