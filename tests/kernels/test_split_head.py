"""Each sampler's two halves, over the parts of a vocabulary that the ranks have, give what it gives whole."""

import pytest
import torch

from serve_app.engine.kernels.sampler import Sampler
from serve_app.engine.kernels.sampler_check import varied_sampling
from serve_app.engine.kernels.self_check import require_agreement
from serve_app.engine.kernels.triton.sampler import SparseTritonSampler, TritonSampler
from tests.support.interpreter import DEVICE


@pytest.mark.parametrize("sampler", [Sampler(), TritonSampler(), SparseTritonSampler()], ids=lambda each: each.name)
def test_the_parts_add_up(sampler):
    sampling = varied_sampling(torch.Generator().manual_seed(0), DEVICE)[:8]
    hidden = torch.randn(8, 32, device=DEVICE)
    embedding = torch.randn(384, 32, device=DEVICE) / 3
    whole_summary, whole_expected = sampler.sample(hidden, embedding, 30.0, sampling)
    summary = torch.empty_like(whole_summary)
    peaks = sampler.summarize(hidden @ embedding.T, 30.0, sampling, summary)
    parts = hidden.new_empty(2, *hidden.shape)
    for own, expected in zip(embedding.chunk(2), parts, strict=True):
        sampler.expect(hidden @ own.T, own, 30.0, sampling.scheduled_temperatures, peaks, summary, expected)
    torch.testing.assert_close(summary, whole_summary)
    require_agreement(parts.sum(dim=0), whole_expected, 1e-3)
