"""Followers in real processes, which take seconds to start. One set serves any number of checkpoints in turn."""

from contextlib import contextmanager

import psutil
import torch

from serve_app.engine.options import EngineOptions
from serve_app.engine.parallel.leader import Leader


@contextmanager
def connected(count):
    threads = torch.get_num_threads()
    leader = Leader(EngineOptions(tensor_parallel_size=count))
    try:
        leader.connect()
        yield leader
    finally:
        leader.close()
        torch.set_num_threads(threads)


def followers_under(pid=None):
    children = psutil.Process(pid).children(recursive=True)
    return [each for each in children if "serve_app.engine.parallel.follower" in _command_of(each)]


def _command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def rerunning():
    """A recorder whose graphs run their Python again, over the graphs' own buffers."""
    return lambda step: step
