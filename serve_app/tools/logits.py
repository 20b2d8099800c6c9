"""The logits of two steps on one canvas, from transformers and from our engine. The second step is conditioned."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serve_app.blocks import Block, Job, Sampling
from serve_app.engine.core import Core
from serve_app.engine.decoding.decoder import Progress
from serve_app.engine.model.head import Head
from serve_app.engine.model.step import CanvasInput, StepOutput
from serve_app.engine.sequence import Sequence
from serve_app.errors import ContextOverflow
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
def our_logits(core: Core, prompt: list[int], canvas: list[int]) -> Tensor:
    """[2, canvas, vocabulary], by the path that a request takes: the scheduler, the pages and any graphs."""
    if len(prompt) >= core.capacity():
        raise ContextOverflow.of(len(prompt), core.capacity() - 1)
    decoder, easel = _SameCanvasTwice(prompt, canvas), Easel(core)
    core.add(Sequence(Job(prompt, 1), decoder, easel.updates.append))
    easel.run()
    return torch.stack([Head(core.model.weights).logits(hidden) for hidden in decoder.hidden])


class _SameCanvasTwice:
    def __init__(self, prompt: list[int], canvas: list[int]) -> None:
        self.tokens = prompt
        self.canvas = CanvasInput(np.array(canvas), np.zeros(len(canvas)), None, _TEMPERATURE, 0, Sampling())
        self.hidden: list[Tensor] = []

    def start(self) -> Progress:
        return Progress()

    def update(self, output: StepOutput) -> Progress:
        assert output.canvas
        self.hidden.append(output.hidden)
        state = output.canvas.state
        self.canvas = replace(self.canvas, state=replace(state, kept_tokens=torch.full_like(state.kept_tokens, -1)))
        return Progress(block=Block([], 2, converged=True, finish="length") if len(self.hidden) == 2 else None)
