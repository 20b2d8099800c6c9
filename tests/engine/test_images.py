from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Gemma4ImageProcessorPil, LogitsProcessorList
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from serve_app.blocks import Job, Sampling
from serve_app.conversation import Conversation, Image, Message, Text
from serve_app.engine.decoding.canvas import Noise
from serve_app.gemma.images import decode, token_grid
from serve_app.gemma.prompt import render
from tests.support.checkpoints import CANVAS
from tests.support.driving import core_of, run_alone
from tests.support.images import encoded, noise

SETTINGS = {"max_soft_tokens": 70}
IMAGES = [noise(1), noise(2, (20, 90))]


def job_showing(images, vocabulary):
    images = {Image(str(index)): decode(encoded(image), SETTINGS) for index, image in enumerate(images)}
    first, second = images
    messages = [Message("user", [Text("Look"), first]), Message("user", [second, Text("Which?")])]
    prompt = render(Conversation(messages), vocabulary, images)
    fields = {"branch_points": prompt.branch_points, "images": prompt.images, "top_logprobs": 384}
    return Job(prompt.tokens, CANVAS, Sampling(seed=1, max_steps=1), **fields)


def logprobs_of(run):
    return torch.tensor([[logprob for _, logprob in sorted(score.top)] for score in run.blocks[0].scores])


@pytest.mark.parametrize("chunk", [16, 100, 2048])
def test_logits_match_transformers_when_chunked_and_when_cached(tiny, reference, vocabulary, chunk):
    job = job_showing(IMAGES, vocabulary)
    tokens, inputs = torch.tensor([job.tokens]), Gemma4ImageProcessorPil(**SETTINGS)(IMAGES, return_tensors="pt")
    # Through `generate`, since in transformers 5.17 a plain forward pass leaves out the images' mask.
    seen = []
    reference.generate(
        tokens,
        decoder_input_ids=torch.tensor(Noise(1, len(job.tokens), CANVAS, 384).tokens()).long()[None],
        pixel_values=inputs["pixel_values"],
        image_position_ids=inputs["image_position_ids"],
        mm_token_type_ids=(tokens == reference.config.image_token_id).long(),
        logits_processor=LogitsProcessorList([lambda tokens, logits: seen.append(logits[0].clone()) or logits]),
        max_new_tokens=CANVAS,
        max_denoising_steps=1,
    )
    (expected,) = seen
    core = core_of(tiny, prefill_chunk=chunk)
    first_only = replace(job, tokens=job.tokens[: job.branch_points[0] + 1], images=job.images[:1])
    cold = run_alone(core_of(tiny, prefill_chunk=chunk), job)
    _, half, cached = (run_alone(core, each) for each in (first_only, job, job))
    assert [run.cached for run in (cold, half, cached)] == [0, *job.branch_points]
    for run in (cold, half, cached):
        torch.testing.assert_close(logprobs_of(run), expected.log_softmax(dim=-1), atol=2e-3, rtol=1e-3)


@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([70, 280]))
def test_images_are_sized_as_transformers_sizes_them(width, height, tokens):
    across, down = token_grid(width, height, 48, tokens)
    assert (48 * down, 48 * across) == get_aspect_ratio_preserving_size(height, width, 16, 9 * tokens, 3)


def test_the_cache_tells_images_apart(tiny, vocabulary):
    core, job = core_of(tiny), job_showing(IMAGES, vocabulary)
    other = job_showing([IMAGES[0], noise(3, (20, 90))], vocabulary)
    assert job.tokens == other.tokens
    first, second = run_alone(core, job), run_alone(core, other)
    assert second.cached == job.branch_points[0]
    assert not torch.allclose(logprobs_of(first), logprobs_of(second), atol=1e-3)
