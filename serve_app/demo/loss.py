"""What the demo's training minimises."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import DiffusionGemmaForBlockDiffusion

from serve_app.demo.examples import Example
from serve_app.demo.shape import CANVAS, PAD, VOCABULARY_SIZE

_CONDITIONING_TEMPERATURE = 0.7  # within the range that the sampler's schedule passes through


class LossWeights(NamedTuple):
    """Each is relative to the loss of denoising."""

    causal: float
    label: float = 0  # of a decision's one token


def loss_of(
    model: DiffusionGemmaForBlockDiffusion, batch: list[Example], conditioned: bool, weights: LossWeights
) -> Tensor:
    """The same weights learn to denoise each block and to write it from left to right."""
    blocks = torch.tensor([each.block + [PAD] * (CANVAS - len(each.block)) for each in batch])
    following = _padded([each.continuation for each in batch], side="right")
    denoised, written = _logits(model, batch, blocks, following, conditioned)

    loss = cross_entropy(denoised.flatten(0, 1), blocks.flatten())
    decisions = [index for index, each in enumerate(batch) if each.is_decision]
    if weights.label and decisions:
        label_loss = cross_entropy(denoised[decisions, 0], blocks[decisions, 0], reduction="sum") / len(batch)
        loss = loss + weights.label * label_loss
    causal_loss = cross_entropy(written.flatten(0, 1), following.flatten(), ignore_index=PAD, reduction="sum")
    return loss + weights.causal * causal_loss / blocks.numel()


def _logits(
    model: DiffusionGemmaForBlockDiffusion, batch: list[Example], blocks: Tensor, following: Tensor, conditioned: bool
) -> tuple[Tensor, Tensor]:
    """The model's guesses at `blocks` from noisy canvases, and at `following` from the tokens before each."""
    contexts = _padded([each.context for each in batch], side="left")
    encoded = model.model.encoder(input_ids=contexts, attention_mask=contexts != PAD)
    visible = torch.cat([contexts != PAD, torch.ones_like(blocks, dtype=torch.bool)], dim=1)
    scales = torch.tensor([[each.noise_scale] for each in batch])

    def denoise(conditioning: Tensor | None) -> Tensor:
        inputs = {"decoder_input_ids": _with_noise(blocks, scales), "self_conditioning_logits": conditioning}
        return model(cache=encoded.cache, decoder_attention_mask=visible, **inputs).logits

    conditioning = None
    if conditioned:
        with torch.no_grad():
            conditioning = denoise(None) / _CONDITIONING_TEMPERATURE
    denoised = denoise(conditioning)

    mask = visible[:, : contexts.shape[1] + following.shape[1]]
    hidden = model.model.encoder(input_ids=following, attention_mask=mask, cache=encoded.cache).last_hidden_state
    hidden = torch.cat([encoded.last_hidden_state[:, -1:], hidden[:, :-1]], dim=1)
    softcap = model.config.text_config.final_logit_softcapping
    written = (model.lm_head(hidden) / softcap).tanh() * softcap
    return denoised, written


def _padded(rows: list[list[int]], side: str) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=PAD, padding_side=side)


def _with_noise(blocks: Tensor, scales: Tensor) -> Tensor:
    share = (scales * torch.rand(len(blocks), 1)).clamp(max=1)
    is_noise = torch.rand(blocks.shape) < share
    return torch.where(is_noise, torch.randint(VOCABULARY_SIZE, blocks.shape), blocks)
