import pytest
import torch

from serve_app.blocks import Sampling
from serve_app.engine.kernels import sampler

ODDS = torch.tensor([[0.2, 1.0, 0.0, 0.5, 0.3, 0.0]])


@pytest.mark.parametrize("width", [6, 383, 1024])
def test_weigh_agrees_with_softmax(width):
    products = torch.randn(5, width, generator=torch.Generator().manual_seed(0)) * 20
    expected = torch.distributions.Categorical(logits=(products / 30).tanh() * 30 / 0.5)
    probs, total, entropy, best = sampler.weigh(products.clone(), 30.0, torch.tensor(0.5))
    torch.testing.assert_close(probs / total[:, None], expected.probs)
    torch.testing.assert_close(entropy, expected.entropy())
    assert best.tolist() == products.argmax(dim=-1).tolist()


def test_draws_are_proportional_to_the_odds_and_never_impossible():
    probs = torch.zeros(1, 1024)
    probs[0, [3, 255, 256, 1000]] = torch.tensor([0.1, 0.2, 0.3, 0.4])
    uniforms = torch.cat([(torch.arange(1000) + 0.5) / 1000, torch.tensor([0.0, 1.0])])
    tokens, counts = sampler.draw(probs.expand(len(uniforms), -1), uniforms).unique(return_counts=True)
    assert dict(zip(tokens.tolist(), counts.tolist(), strict=True)) == {3: 101, 255: 200, 256: 300, 1000: 401}


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0.2, 1, 0, 0.5, 0.3, 0]),
        (Sampling(temperature=0.5), [0.04, 1, 0, 0.25, 0.09, 0]),
        (Sampling(top_k=2), [0, 1, 0, 0.5, 0, 0]),
        (Sampling(top_k=99), [0.2, 1, 0, 0.5, 0.3, 0]),
        (Sampling(top_p=0.8), [0, 1, 0, 0.5, 0.3, 0]),
        (Sampling(top_p=0), [0, 1, 0, 0, 0, 0]),
        (Sampling(top_k=3, top_p=0.8), [0, 1, 0, 0.5, 0, 0]),
    ],
)
def test_a_requests_settings_shape_the_draw(sampling, expected):
    probs = ODDS.clone()
    assert sampler.shape_probs(probs, sampling)[0].tolist() == pytest.approx(expected, abs=1e-6)
    assert probs.equal(ODDS)  # Conditioning still needs them.


def test_top_p_leaves_a_flat_row_whole():
    probs = torch.linspace(1, 0.9, 4096)[None]
    assert sampler.shape_probs(probs, Sampling(top_p=0.9)).equal(probs)


def test_the_surest_position_is_accepted_whatever_its_entropy():
    assert sampler.accept(torch.tensor([5.0, 3.0, 4.0]), 0.1).tolist() == [False, True, False]
    assert sampler.accept(torch.tensor([0.06, 2.0, 0.05, 0.07]), 0.1).tolist() == [True, False, True, False]
