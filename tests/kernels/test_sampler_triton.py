"""Triton's sampler against the reference, on logits that the test chooses."""

import math

import pytest
import torch

from serve_app.engine.kernels import sampler
from serve_app.engine.kernels.sampler import Sampler
from serve_app.engine.kernels.sampler_check import sparse_expectation
from serve_app.engine.kernels.self_check import require_agreement
from serve_app.engine.kernels.triton import sampler as sampler_triton
from serve_app.engine.kernels.triton.sampler import SparseTritonSampler, TritonSampler
from tests.support.interpreter import DEVICE
from tests.support.sampling import sampling_metadata


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(sampler_triton, "_TILE_ELEMENTS", 64)


def sample(backend, products, uniforms, temperature=1.0, **limits):
    rows = len(products)
    schedule = torch.linspace(0.4, 0.8, rows).to(DEVICE)
    sampling = sampling_metadata(schedule, uniforms=uniforms, temperatures=temperature, **limits)
    summary = torch.full((4, rows), torch.nan, device=DEVICE)
    return summary, backend._sample_tile(products.to(DEVICE, copy=True), 30.0, sampling, summary)


def assert_same(products, uniforms, **settings):
    (found, probs), (expected, wanted) = (
        sample(each, products, uniforms, **settings) for each in (TritonSampler(), Sampler())
    )
    assert found[[0, 2]].tolist() == expected[[0, 2]].tolist()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(probs.float(), wanted.float(), atol=1e-5, rtol=1e-3 if probs.itemsize == 4 else 2e-2)
    return found[2].tolist()


@pytest.mark.parametrize("vocabulary", [20, 64, 200])
def test_entropy_best_draw_and_probabilities(vocabulary):
    scales = torch.tensor([0.1, 1, 3, 10, 30])[:, None]
    assert_same(torch.randn(5, vocabulary) * scales, torch.rand(5))


def test_each_row_has_its_own_temperature():
    products = torch.randn(1, 150).mul(0.3).expand(4, -1).contiguous()
    drawn = assert_same(products, [0.77] * 4, temperature=[1.0, 0.0, 2.0, 1e-9])
    best = products[0].argmax()
    assert drawn[0] != best
    assert drawn[1] == best
    assert drawn[3] == best


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(7, 1.0, 0.0), (0, 0.7, 0.0), (9, 0.5, 0.0), (0, 1.0, 0.004), (0, 0.9, 0.5)]
)
def test_top_k_top_p_and_min_p_cut_at_the_same_token(top_k, top_p, min_p, dtype):
    # The last draw lands on the last token that is kept, so a floor that is one rank off changes it.
    products = torch.stack([torch.linspace(2, -2, 150), -1 - torch.rand(150)]).to(dtype)
    uniforms = [0.9999, 0.43]
    assert assert_same(products, uniforms, top_k=top_k, top_p=top_p, min_p=min_p) != assert_same(products, uniforms)


def test_extreme_settings_and_ties():
    products = torch.randn(5, 100).half()
    products[3:] = torch.tensor([0.0, 1, 1, 1, 2]).repeat(20)  # Tokens that tie at the floor are all kept.
    assert_same(products, [0.93] * 5, top_k=[1, 0, 2**31 - 1, 25, 25], top_p=[1.0, 0.0, 1.0, 1.0, 0.95])


def test_top_p_cuts_a_flat_row_too(monkeypatch):
    monkeypatch.setattr(sampler, "_FIRST_CANDIDATES", 10)
    assert assert_same(torch.linspace(0.1, 0, 90).half()[None], [0.999], top_p=0.5) == [42]


def test_the_ends_of_the_interval_draw_tokens_that_are_possible():
    products = torch.full((2, 200), -20.0).half()
    products[:, [70, 130]] = 5
    assert sample(TritonSampler(), products, [0.0, 1 - 2**-24], top_k=2)[0][2].tolist() == [70, 130]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("top_k", [0, 3])
def test_nan_reaches_the_entropy_and_not_the_tokens(top_k):
    products = torch.randn(3, 100).half()
    products[0] = torch.nan
    products[1, 77] = torch.nan
    summary, _ = sample(TritonSampler(), products, [0.5] * 3, top_k=top_k)
    assert summary[3].isnan().tolist() == [True, True, False]
    assert all(0 <= token < 100 for token in summary[[0, 2]].flatten().tolist())


@pytest.mark.parametrize(("rows", "vocabulary", "width"), [(3, 100, 24), (70, 600, 136)])
def test_sparse_conditioning_is_off_by_at_most_the_probability_that_it_drops(rows, vocabulary, width, monkeypatch):
    monkeypatch.setattr(sampler_triton, "_TILE_ELEMENTS", 4096)
    embedding = torch.randn(vocabulary, width, device=DEVICE) * width**-0.5
    hidden = torch.randn(rows, width, device=DEVICE) * torch.linspace(0.1, 4, rows, device=DEVICE)[:, None]
    sampling = sampling_metadata(torch.full((rows,), 0.6, device=DEVICE), uniforms=0.5, temperatures=1)
    (summary, sparse), (expected, exact) = (
        each.sample(hidden, embedding, 30.0, sampling) for each in (SparseTritonSampler(), Sampler())
    )
    torch.testing.assert_close(summary, expected, atol=1e-4, rtol=1e-3)
    require_agreement(sparse, sparse_expectation(hidden, embedding, 30.0, sampling), 1e-4)

    probs = ((hidden @ embedding.T / 30).tanh() * 30 / 0.6).softmax(dim=1)
    dropped = probs.where(probs < probs.amax(dim=1, keepdim=True) * math.exp(-10), 0).sum(dim=1)
    errors = (sparse - exact).norm(dim=1)
    assert (errors <= dropped * embedding.norm(dim=1).max() + 1e-5).all()
    assert errors.max() > 1e-5
