"""A stand-in for CUDA graphs on a CPU, with their one hard rule: a replay runs no Python of ours.

It repeats the recorded ops and launches on the very tensors that they had, so anything that a step took from the host
while it was recorded is frozen, as it would be on a GPU.
"""

from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.commands = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default), "a host sync"
        result = op(*args, **kwargs or {})

        def repeat():
            for kept, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs or {})), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

        if "empty" not in str(op):
            self.commands.append(repeat)
        return result


def record(step):
    from triton.runtime.jit import KernelInterface

    recording = _Recording()
    launch = KernelInterface.__getitem__

    def note(kernel, grid):
        return lambda *args, **constants: recording.commands.append(lambda: launch(kernel, grid)(*args, **constants))

    with patch.object(KernelInterface, "__getitem__", note), recording:
        output = step()

    def replay():
        for command in recording.commands:
            command()
        return output

    return replay
