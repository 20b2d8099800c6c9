"""Each operation as plain torch and as Triton, side by side. Kernels take bare tensors and know nothing above them."""
