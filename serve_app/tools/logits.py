"""The logits of two steps on one canvas, from transformers and from our engine. The second step is conditioned."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList

from serve_app.engine.core import Core
from serve_app.engine.decoding.decoder import Progress
from serve_app.engine.decoding.widths import WidthByLoad
from serve_app.engine.model.head import Head
from serve_app.engine.model.step import CanvasInput, PendingOutput, StepOutput
from serve_app.engine.sequence import Sequence
from serve_app.errors import ContextOverflow
from serve_app.jobs import Block, Job, PlacedImage, SamplingParams
from serve_app.tools.contestants import Easel

_TEMPERATURE = 0.8


@torch.inference_mode()
def reference_logits(model: Any, prompt: list[int], canvas: list[int]) -> Tensor:
    """[2, canvas, vocabulary]"""
    inputs = {"input_ids": [prompt], "decoder_input_ids": [canvas]}
    tensors = {name: torch.tensor(tokens, device=model.device) for name, tokens in inputs.items()}
    first = model(**tensors).logits
    second = model(**tensors, self_conditioning_logits=(first / _TEMPERATURE).to(model.dtype)).logits
    return torch.cat([first, second])


@torch.inference_mode()
def reference_logits_with_images(
    model: Any, prompt: list[int], canvas: list[int], images: Iterable[PlacedImage], image_settings: dict[str, Any]
) -> Tensor:
    """[1, canvas, vocabulary]. Through `generate`, since in transformers 5.17 a forward pass drops the images' mask."""
    from PIL import Image
    from transformers import Gemma4ImageProcessorPil

    pixels = [Image.frombytes("RGB", (each.image.width, each.image.height), each.image.rgb) for each in images]
    inputs = Gemma4ImageProcessorPil(**image_settings)(pixels, do_resize=False, return_tensors="pt").to(model.device)
    tokens = torch.tensor([prompt], device=model.device)
    seen = []

    def keep(tokens: Tensor, logits: Tensor) -> Tensor:
        seen.append(logits.clone())
        return logits

    model.generate(
        tokens,
        decoder_input_ids=torch.tensor([canvas], device=model.device),
        pixel_values=inputs["pixel_values"],
        image_position_ids=inputs["image_position_ids"],
        mm_token_type_ids=(tokens == model.config.image_token_id).long(),
        logits_processor=LogitsProcessorList([keep]),
        max_new_tokens=len(canvas),
        max_denoising_steps=1,
    )
    return seen[0]


@torch.inference_mode()
def our_logits(core: Core, prompt: list[int], canvas: list[int], **job_fields: Any) -> Tensor:
    """[2, canvas, vocabulary], by the path that a request takes: the scheduler, the pages and any graphs."""
    if len(prompt) >= core.capacity():
        raise ContextOverflow.of(len(prompt), core.capacity() - 1)
    decoder = _SameCanvasTwice(prompt, canvas)
    easel = Easel(core)
    core.add(Sequence(Job(prompt, 1, **job_fields), decoder, easel.updates.append))
    easel.run()
    return torch.stack([Head(core.model.weights).logits(hidden) for hidden in decoder.hidden])


class _SameCanvasTwice:
    def __init__(self, prompt: list[int], canvas: list[int]) -> None:
        self._prompt = prompt
        self.next_input = CanvasInput(np.array(canvas), np.zeros(len(canvas)), None, _TEMPERATURE, 0, SamplingParams())
        self.hidden: list[Tensor] = []

    def tokens_from(self, start: int) -> list[int]:
        return self._prompt[start:]

    def follow(self, policy: WidthByLoad) -> bool:
        return False

    def look_ahead(self, pending: PendingOutput) -> None:
        return None

    def start(self) -> Progress:
        return Progress()

    def update(self, output: StepOutput) -> Progress:
        assert output.canvas
        self.hidden.append(output.hidden)
        state = output.canvas.state
        none_kept = torch.full_like(state.kept_tokens, -1)
        self.next_input = replace(self.next_input, state=replace(state, kept_tokens=none_kept))
        if len(self.hidden) == 2:
            return Progress(block=Block([], 2, converged=True, finish="length"))
        return Progress()
