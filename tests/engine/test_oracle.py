"""The engine against transformers, in float32."""

from dataclasses import replace

import pytest
import torch
from transformers.models.diffusion_gemma import generation_diffusion_gemma as generation

from serve_app.engine.decoding.canvas import Noise
from serve_app.engine.kernels.backends import Backends
from serve_app.jobs import CanvasDraft, Job, SamplingParams
from serve_app.tools.logits import our_logits, reference_logits
from tests.support.checkpoints import CANVAS, WINDOW
from tests.support.driving import core_of, prompt_of, run_alone


@pytest.mark.parametrize("length", [1, WINDOW - 2, WINDOW - 1, WINDOW, WINDOW + 1, 5 * CANVAS, 600])
@pytest.mark.parametrize("chunk", [CANVAS, 5, 1000])
def test_logits_agree_with_and_without_conditioning(tiny, reference, length, chunk):
    prompt = prompt_of(length)
    canvas = prompt_of(CANVAS, seed=1)
    expected = reference_logits(reference, prompt, canvas)
    assert not torch.allclose(expected[0], expected[1], atol=0.1)
    for backends in (Backends(), None):
        found = our_logits(core_of(tiny, backends, prefill_chunk=chunk), prompt, canvas)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_a_seeds_noise_never_changes():
    noise = Noise(seed=5, position=9, width=3, vocabulary_size=262144)
    assert noise.tokens().tolist() == [4779, 2127, 186629]
    assert (noise.uniforms() * 2**24).tolist() == [157532, 12535803, 9213236]


class SharedDraws:
    """Gives `generate` the engine's random numbers, and records what it accepts."""

    def __init__(self, monkeypatch, seed, position, vocabulary_size):
        self.accepted = []
        renoise = generation.EntropyBoundSampler.renoise_canvas
        draws = self
        self.within_block = False

        def initialize_canvas(sampler, batch_size, device):
            nonlocal position
            if not draws.within_block:
                draws.noise = Noise(seed, position, CANVAS, vocabulary_size)
                position += CANVAS
                draws.accepted.append([])
            return torch.tensor(draws.noise.tokens()).long()[None]

        def renoise_canvas(sampler, *arguments):
            draws.accepted[-1].append(sampler.accepted_token_mask[0].tolist())
            draws.within_block = True
            canvas = renoise(sampler, *arguments)
            draws.within_block = False
            return canvas

        def multinomial(probabilities, num_samples):
            return torch.searchsorted(
                probabilities.double().cumsum(-1), torch.tensor(draws.noise.uniforms())[:, None].double()
            )

        monkeypatch.setattr(generation.EntropyBoundSampler, "initialize_canvas", initialize_canvas)
        monkeypatch.setattr(generation.EntropyBoundSampler, "renoise_canvas", renoise_canvas)
        monkeypatch.setattr(torch, "multinomial", multinomial)


@pytest.mark.parametrize(("entropy_bound", "confidence", "stability"), [(0.1, 0.005, 1), (9.0, 0.9, 0), (99.0, 3.0, 1)])
def test_the_same_draws_give_the_same_tokens_and_steps(
    tiny, reference, monkeypatch, entropy_bound, confidence, stability
):
    prompt = prompt_of(9)
    steps = 24
    model = replace(tiny, denoising=replace(tiny.denoising, stability_threshold=stability))
    sampling = SamplingParams(seed=5, max_steps=steps, entropy_bound=entropy_bound, confidence_threshold=confidence)
    run = run_alone(core_of(model), Job(prompt, 4 * CANVAS, sampling).with_sampling(include_drafts=True))

    draws = SharedDraws(monkeypatch, 5, len(prompt), len(tiny.weights.embedding))
    monkeypatch.setattr(reference.generation_config, "eos_token_id", None)
    # transformers 5.17 encodes an image placeholder as padding, even one that the model itself wrote.
    monkeypatch.setattr(reference.config, "image_token_id", -1)
    expected = reference.generate(
        torch.tensor([prompt]),
        max_new_tokens=4 * CANVAS,
        max_denoising_steps=steps,
        sampler_config=generation.EntropyBoundSamplerConfig(entropy_bound),
        confidence_threshold=confidence,
        stability_threshold=stability,
    )

    assert run.tokens == expected.sequences[0, len(prompt) :].tolist()
    assert [block.steps for block in run.blocks] == [len(block) for block in draws.accepted]
    accepted = [update.accepted for update in run.updates if isinstance(update, CanvasDraft)]
    assert accepted == [mask for block in draws.accepted for mask in block]
    assert any(block.converged and block.steps < steps for block in run.blocks) == (confidence > 0.1)
