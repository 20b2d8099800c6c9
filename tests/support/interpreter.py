"""Without a GPU, Triton's kernels run in its interpreter. Triton reads the variable when it is first imported."""

import os

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
if DEVICE.type == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")
