"""A pass over two cards, on tensors that have a device and no storage. torch refuses an op that mixes devices."""

from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.runtime.jit import KernelInterface

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.choice import candidates
from serve_app.engine.kernels.target import Target
from serve_app.engine.loading.assembly import assemble
from serve_app.engine.loading.source import Source
from serve_app.engine.model.kv_cache import KVCache, PageLayout
from serve_app.engine.model.workload import workload_of
from serve_app.engine.runner import ModelRunner
from serve_app.tools.shapes import empty_model

CARDS = [torch.device("meta", 0), torch.device("meta", 1)]


def test_every_kernel_gets_tensors_of_one_card():
    launched = []

    def note(kernel, grid):
        return lambda *arguments, **constants: launched.append(
            {each.device for each in arguments if torch.is_tensor(each)}
        )

    model = empty_model(
        "eighth", torch.bfloat16, num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2
    )
    with FakeTensorMode(allow_non_fake_inputs=True), patch.object(KernelInterface, "__getitem__", note):
        tensors = {
            name: torch.empty(each.shape, dtype=each.dtype, device=CARDS[0])
            for name, each in model.state_dict().items()
        }
        weights = assemble(model, Source(tensors, torch.bfloat16, torch.bfloat16, CARDS[0]), CARDS)
        found = candidates(workload_of(weights, 8), Target.card(90, 132), "triton", compile=False)
        backends = Backends(**{operation: each[0].build() for operation, each in found.items() if each})
        cache = KVCache(weights, PageLayout.of(weights), 9)
        ModelRunner(weights, None, backends, cache, 8, 1).compile_kernels(prefill_chunk=16)
    assert list(cache.memory) == CARDS
    assert {frozenset(devices) for devices in launched} == {frozenset([card]) for card in CARDS}
