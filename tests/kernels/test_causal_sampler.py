"""Triton's causal draw against the reference, on logits that the test chooses."""

from dataclasses import replace

import pytest
import torch

from serve_app.engine.kernels.causal_sampler import FAILED, CausalSampler
from serve_app.engine.kernels.sampler_check import random_draws
from serve_app.engine.kernels.triton import causal_sampler as causal_sampler_triton
from serve_app.engine.kernels.triton.causal_sampler import TritonCausalSampler
from tests.support.interpreter import DEVICE


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(causal_sampler_triton, "_TILE_ELEMENTS", 64)


def inputs_for(products):
    return random_draws(products.to(DEVICE), torch.Generator().manual_seed(0))


def draw(backend, products, draws, tables):
    drawn = torch.empty(2, len(products), dtype=torch.int32, device=DEVICE)
    backend.draw_tile(products.to(DEVICE, copy=True), 30.0, draws, tables, drawn)
    return drawn.tolist()


@pytest.mark.parametrize("vocabulary", [21, 150])
def test_every_setting_penalty_and_mask(vocabulary):
    products = 2 * torch.randn(24, vocabulary)
    inputs = products, *inputs_for(products)
    assert draw(TritonCausalSampler(), *inputs) == draw(CausalSampler(), *inputs)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", [CausalSampler(), TritonCausalSampler()], ids=lambda backend: backend.name)
def test_nan_is_reported_and_the_token_can_still_be_looked_up(backend):
    products = torch.randn(6, 100)
    draws, tables = inputs_for(products)
    products[0] = torch.nan
    products[1, 77] = torch.nan
    products[4, 3] = torch.nan
    tokens, unmasked = draw(backend, products, draws, tables)
    assert [each == FAILED for each in unmasked] == [True, True, False, False, True, False]
    assert all(0 <= token < 100 for token in tokens)


def test_a_little_rounding_changes_no_draw_from_a_flat_distribution():
    products = torch.randn(64, 30_000) / 10
    draws, tables = inputs_for(products)
    ones = torch.ones_like(draws.top_p)
    draws = replace(draws, temperatures=ones, top_p=ones, top_k=0 * draws.top_k)
    rounded = products + torch.linspace(0, 1e-3, 30_000)
    assert draw(CausalSampler(), products, draws, tables)[0] == draw(CausalSampler(), rounded, draws, tables)[0]
