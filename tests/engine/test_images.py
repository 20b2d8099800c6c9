from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Gemma4ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from serve_app.conversation import Conversation, Image, Message, Text
from serve_app.engine.decoding.canvas import Noise
from serve_app.gemma.prompt.images import decode, token_grid
from serve_app.gemma.prompt.render import render
from serve_app.jobs import Job, SamplingParams
from serve_app.tools.logits import reference_logits_with_images
from tests.support.checkpoints import CANVAS, TINY, WINDOW
from tests.support.driving import changed, core_of, run_alone
from tests.support.images import encoded, noise

SETTINGS = {"max_soft_tokens": 70}
IMAGES = [noise(1), noise(2, (20, 90))]


def job_showing(images, vocabulary):
    images = {Image(str(index)): decode(encoded(image), SETTINGS) for index, image in enumerate(images)}
    first, second = images
    messages = [Message("user", [Text("Look"), first]), Message("user", [second, Text("Which?")])]
    prompt = render(Conversation(messages), vocabulary, images)
    fields = {"branch_points": prompt.branch_points, "images": prompt.images, "top_logprobs": 384}
    return changed(Job(prompt.tokens, CANVAS, SamplingParams(seed=1, max_steps=1)), **fields)


@contextmanager
def with_googles_masks(model, job):
    """Causal, but in sliding layers an image's tokens also see each other, as far as the window reaches."""
    positions = torch.arange(len(job.tokens))
    image_of = torch.zeros(len(job.tokens))
    for number, placed in enumerate(job.images, 1):
        image_of[placed.start : placed.end] = number
    distances = positions[:, None] - positions
    same_image = (image_of[:, None] == image_of) & (image_of > 0)
    masks = {
        "full_attention": distances >= 0,
        "sliding_attention": ((distances >= 0) | same_image) & (distances.abs() < WINDOW),
    }
    with ExitStack() as hooks:
        for layer, kind in zip(model.model.encoder.language_model.layers, TINY["layer_types"], strict=True):
            mask = {"attention_mask": torch.where(masks[kind], 0, -1e30)[None, None]}
            hook = partial(lambda mask, module, args, kwargs: (args, kwargs | mask), mask)
            hooks.enter_context(layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def logprobs_of(run):
    return torch.tensor([[logprob for _, logprob in sorted(score.top)] for score in run.blocks[0].scores])


@pytest.mark.parametrize("chunk", [16, 100, 2048])
@pytest.mark.parametrize("convention", ["google", "transformers"])
def test_logits_follow_the_convention_when_chunked_and_when_cached(tiny, reference, vocabulary, convention, chunk):
    job = job_showing(IMAGES, vocabulary)
    canvas = Noise(1, len(job.tokens), CANVAS, 384).tokens().astype(int).tolist()
    logits = {"transformers": reference_logits_with_images(reference, job.tokens, canvas, job.images, SETTINGS)}
    with with_googles_masks(reference, job):
        logits["google"] = reference_logits_with_images(reference, job.tokens, canvas, job.images, SETTINGS)
    assert not torch.allclose(*logits.values(), atol=0.05)
    core, other = (core_of(tiny, prefill_chunk=chunk, image_convention=convention) for _ in range(2))
    first_only = replace(job, tokens=job.tokens[: job.branch_points[0] + 1], images=job.images[:1])
    cold = run_alone(other, job)
    _, half, cached = (run_alone(core, each) for each in (first_only, job, job))
    assert [run.cached for run in (cold, half, cached)] == [0, *job.branch_points]
    for run in (cold, half, cached):
        torch.testing.assert_close(logprobs_of(run), logits[convention][0].log_softmax(dim=-1), atol=2e-3, rtol=1e-3)


def test_pixels_are_resized_as_transformers_resizes_them():
    ours = [decode(encoded(image), SETTINGS) for image in IMAGES]
    resized = [PIL.Image.frombytes("RGB", (each.width, each.height), each.rgb) for each in ours]
    processor = partial(Gemma4ImageProcessorPil(**SETTINGS), return_tensors="pt")
    torch.testing.assert_close(processor(resized, do_resize=False)["pixel_values"], processor(IMAGES)["pixel_values"])


@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([70, 280]))
def test_images_are_sized_as_transformers_sizes_them(width, height, tokens):
    across, down = token_grid(width, height, 48, tokens)
    expected_height, expected_width = get_aspect_ratio_preserving_size(height, width, 16, 9 * tokens, 3)
    assert 48 * down == expected_height
    assert 48 * across == expected_width


def test_the_cache_tells_images_apart(tiny, vocabulary):
    core = core_of(tiny)
    job = job_showing(IMAGES, vocabulary)
    other = job_showing([IMAGES[0], noise(3, (20, 90))], vocabulary)
    assert job.tokens == other.tokens
    first = run_alone(core, job)
    second = run_alone(core, other)
    assert second.cached == job.branch_points[0]
    assert not torch.allclose(logprobs_of(first), logprobs_of(second), atol=1e-3)
