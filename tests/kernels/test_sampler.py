import pytest
import torch

from serve_app.engine.kernels import sampler
from serve_app.engine.kernels.causal_sampler import DrawMetadata
from serve_app.engine.kernels.columns import columns_of
from serve_app.engine.kernels.cpu.sampler import TiledSampler
from serve_app.engine.kernels.sampler_check import PENALTIES, SETTINGS
from serve_app.jobs import SamplingParams
from tests.support.sampling import sampling_metadata

PROBS = torch.tensor([[0.2, 1.0, 0.0, 0.5, 0.3, 0.0]])


def shaped(probs, *settings):
    tensors = {}
    for name, column in columns_of(sampler.DrawSettings).items():
        tensors[name] = torch.tensor([getattr(each, column.setting) for each in settings])
    return sampler.shape_rows(probs, sampler.DrawSettings(**tensors))


@pytest.mark.parametrize("width", [6, 383, 1024])
def test_weigh_agrees_with_softmax(width):
    products = torch.randn(5, width, generator=torch.Generator().manual_seed(0)) * 20
    expected = torch.distributions.Categorical(logits=(products / 30).tanh() * 30 / 0.5)
    probs, total, entropy, best = sampler.weigh(products.clone(), 30.0, torch.full((5,), 0.5))
    torch.testing.assert_close(probs / total[:, None], expected.probs)
    torch.testing.assert_close(entropy, expected.entropy())
    assert best.tolist() == products.argmax(dim=-1).tolist()


def test_draws_are_proportional_to_the_probs_and_never_impossible():
    probs = torch.zeros(1, 1024)
    probs[0, [3, 255, 256, 1000]] = torch.tensor([0.1, 0.2, 0.3, 0.4])
    uniforms = torch.cat([(torch.arange(1000) + 0.5) / 1000, torch.tensor([0.0, 1.0])])
    tokens, counts = sampler.draw(probs.expand(len(uniforms), -1), uniforms).unique(return_counts=True)
    assert dict(zip(tokens.tolist(), counts.tolist(), strict=True)) == {3: 101, 255: 200, 256: 300, 1000: 401}


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (SamplingParams(), [0.2, 1, 0, 0.5, 0.3, 0]),
        (SamplingParams(temperature=0.5), [0.04, 1, 0, 0.25, 0.09, 0]),
        (SamplingParams(top_k=2), [0, 1, 0, 0.5, 0, 0]),
        (SamplingParams(top_k=99), [0.2, 1, 0, 0.5, 0.3, 0]),
        (SamplingParams(top_p=0.8), [0, 1, 0, 0.5, 0.3, 0]),
        (SamplingParams(top_p=0), [0, 1, 0, 0, 0, 0]),
        (SamplingParams(top_k=3, top_p=0.8), [0, 1, 0, 0.5, 0, 0]),
        (SamplingParams(min_p=0.25), [0, 1, 0, 0.5, 0.3, 0]),
        (SamplingParams(min_p=1), [0, 1, 0, 0, 0, 0]),
        (SamplingParams(temperature=0.5, min_p=0.2), [0, 1, 0, 0.25, 0, 0]),
        (SamplingParams(top_p=0.6, min_p=0.25), [0, 1, 0, 0.5, 0, 0]),
    ],
)
def test_a_requests_settings_shape_the_draw(sampling, expected):
    probs = PROBS.clone()
    assert shaped(probs, sampling)[0].tolist() == pytest.approx(expected, abs=1e-6)
    assert probs.equal(PROBS)  # Conditioning still needs them.


def test_top_p_cuts_a_flat_row_too():
    probs = torch.linspace(1, 0.9, 4096)[None]
    assert shaped(probs, SamplingParams(top_p=0.9)).count_nonzero() == (probs.cumsum(1) < 0.9 * probs.sum()).sum() + 1


def test_each_row_has_its_own_settings():
    rows = shaped(PROBS.repeat(3, 1), SamplingParams(top_k=1), SamplingParams(), SamplingParams(top_k=2))
    assert rows.count_nonzero(dim=1).tolist() == [1, 4, 2]


@pytest.mark.parametrize("name", columns_of(sampler.DrawSettings))
def test_rows_that_differ_in_any_one_setting_are_not_grouped(name):
    tensors = {each: torch.ones(3) for each in columns_of(sampler.DrawSettings)}
    tensors[name][1] = 0.5
    assert [rows for rows, _, _ in sampler.DrawSettings(**tensors).groups()] == [[0, 2], [1]]


def test_a_request_that_sets_nothing_has_no_limits():
    columns = columns_of(sampler.DrawSettings)
    defaults = {name: getattr(SamplingParams(), columns[name].setting) for name in sampler.NO_LIMITS}
    assert defaults == sampler.NO_LIMITS


def test_the_self_check_tries_every_setting():
    settings = {name for name, column in columns_of(DrawMetadata).items() if column.setting}
    assert {name for row in SETTINGS + PENALTIES for name in row} == settings


def test_each_canvas_accepts_its_surest_positions_and_always_one():
    entropy = torch.tensor([5.0, 3.0, 4.0, 0.06, 2.0, 0.05, 0.07, 1.0, 1.0, 1.0])
    widths = torch.tensor([3, 4, 3])
    bounds, starts, stops = (
        torch.tensor(each).repeat_interleave(widths) for each in ([0.1, 0.1, 1], [0, 3, 7], [3, 7, 10])
    )
    assert sampler.accept(entropy, bounds, starts, stops, 4).int().tolist() == [0, 1, 0, 1, 0, 1, 0, 1, 1, 0]


@pytest.mark.parametrize("sharpness", [0.05, 1, 5])
def test_the_cpus_tiled_sampler_equals_the_reference(sharpness):
    embedding = torch.randn(3072, 8)
    hidden = torch.randn(300, 8) * sharpness
    temperatures, top_k, top_p, min_p = torch.tensor(
        [(1, 0, 1, 0), (0, 5, 1, 0), (0.3, 0, 1, 0), (2, 0, 1, 0.5), (2, 0, 1, 0), (1, 4, 0.9, 0)] * 50
    ).T
    sampling = sampling_metadata(
        torch.linspace(0.4, 0.8, 300),
        uniforms=torch.rand(300),
        temperatures=temperatures,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
    )
    hidden[-2] = torch.nan
    assert TiledSampler.suits(embedding)
    for rows in (slice(None), slice(1)):
        inputs = hidden[rows], embedding, 30.0, sampling[rows]
        (found, conditioning), (expected, wanted) = (
            each.sample(*inputs) for each in (TiledSampler(), sampler.Sampler())
        )
        torch.testing.assert_close(
            (found[[1, 3]], conditioning), (expected[[1, 3]], wanted), atol=1e-3, rtol=1e-3, equal_nan=True
        )
        assert (found[[0, 2]] != expected[[0, 2]])[:, :-2].sum() <= 1  # a number at the very edge of a token
        assert found[[0, 2]].max() < 3072
