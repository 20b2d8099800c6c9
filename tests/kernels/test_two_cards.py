"""A pass over two cards, on tensors that have a device and no storage. torch refuses an op that mixes devices."""

from unittest.mock import patch

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.runtime.jit import KernelInterface

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.choice import candidates
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import TileTable
from serve_app.engine.loading.assembly import Recipe, assemble
from serve_app.engine.loading.loader import empty_model, shapes_of
from serve_app.engine.loading.source import WeightSource
from serve_app.engine.model.kv_cache import KVCache, PageLayout
from serve_app.engine.model.workload import workload_of
from serve_app.engine.options import EngineOptions
from serve_app.engine.runner import ModelRunner
from serve_app.tools.shapes import config_of

CARDS = [torch.device("meta", 0), torch.device("meta", 1)]


@pytest.mark.parametrize("quantization", [None, "nvfp4"])
def test_every_kernel_gets_tensors_of_one_card(quantization):
    launched = []

    def note(kernel, grid):
        return lambda *arguments, **constants: launched.append(
            {each.device for each in arguments if torch.is_tensor(each)}
        )

    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = empty_model(config_of("full", num_experts=8, **layers), torch.bfloat16)
    shapes = shapes_of(model)
    recipe = Recipe(torch.bfloat16, torch.bfloat16, quantization)
    with FakeTensorMode(allow_non_fake_inputs=True), patch.object(KernelInterface, "__getitem__", note):
        tensors = {
            name: torch.empty(each.shape, dtype=each.dtype, device=CARDS[0])
            for name, each in model.state_dict().items()
        }
        weights = assemble(model, WeightSource(tensors, shapes, torch.bfloat16, CARDS[0]), CARDS, recipe)
        found = candidates(workload_of(weights, 8), EngineOptions(kernels="triton"), TileTable(Target.card(90, 132)))
        backends = Backends(**{operation: each[0].build() for operation, each in found.items() if each})
        cache = KVCache(weights, PageLayout.of(weights), 9)
        ModelRunner(weights, None, backends, cache, 8, EngineOptions()).compile_kernels(prefill_chunk=16)
    assert list(cache.memory) == CARDS
    assert {frozenset(devices) for devices in launched} == {frozenset([card]) for card in CARDS}
