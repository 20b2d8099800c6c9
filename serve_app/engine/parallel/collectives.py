"""The ranks' collectives, by NCCL between GPUs and by gloo on a CPU. Both listen on loopback only.

The group is not torch's default one, which a program that uses `LLM` may need for itself.
"""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from serve_app.engine.loading.placement import devices_for
from serve_app.engine.options import EngineOptions
from serve_app.engine.ranks import Ranks

_LOOPBACK = "127.0.0.1"
_NEVER = timedelta(days=1)  # The leader notices a hang, and can say whose it is.
_NCCL_ENVIRONMENT = {
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # After an error, abort the group and not the whole process.
    "TORCH_NCCL_ENABLE_MONITORING": "0",  # It would kill the process if that abort took long.
}


class Collectives(Ranks):
    def __init__(self, rank: int, count: int) -> None:
        self.rank = rank
        self.count = count
        self._group: Any = None

    def join(self, folder: Path, options: EngineOptions) -> None:
        """Returns once every rank has. They find each other through a file, so no port has to be agreed on."""
        (device,) = devices_for(options, self.rank)
        store = distributed.FileStore(str(folder / "store"), self.count)
        if device.type == "cuda":
            os.environ.update(_NCCL_ENVIRONMENT)
            torch.cuda.set_device(device)
            nccl: Any = distributed.ProcessGroupNCCL
            self._group = nccl(store, self.rank, self.count, _NEVER)
        else:
            self._group = _gloo_group(store, self.rank, self.count)
        # NCCL connects and takes its memory at the first use of each kind, which must come before the cache is sized.
        trial = torch.ones(self.count, 1, device=device)
        self.all_gather(self.all_to_all(self.broadcast(self.all_reduce(trial)))).cpu()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous()
        self._group.allreduce([tensor]).wait()  # On a GPU it is the stream that waits, so a graph can hold this.
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous()
        self._group.broadcast([tensor]).wait()
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty(self.count, *tensor.shape)
        self._group._allgather_base(gathered.view(-1), tensor.contiguous().view(-1)).wait()
        return gathered

    def all_to_all(self, tensor: Tensor) -> Tensor:
        received = tensor.new_empty(tensor.shape)
        self._group.alltoall_base(received, tensor.contiguous(), [], []).wait()
        return received

    def leave(self) -> None:
        """Frees a GPU that is waiting for a rank that has gone."""
        group = self._group
        self._group = None
        if group is not None:
            group.abort()


def _gloo_group(store: distributed.Store, rank: int, count: int) -> Any:
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=_LOOPBACK)]
    options._timeout = _NEVER
    return gloo(store, rank, count, options)
