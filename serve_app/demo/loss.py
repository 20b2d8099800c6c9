"""What the demo's training minimises."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import DiffusionGemmaForBlockDiffusion

from serve_app.demo.examples import Example
from serve_app.demo.lessons import SCENE
from serve_app.demo.shape import CANVAS, PAD, VOCABULARY_SIZE
from serve_app.gemma.vocabulary import Vocabulary

_CONDITIONING_TEMPERATURE = 0.7  # within the range that the sampler's schedule passes through


class LossWeights(NamedTuple):
    """Each is relative to the loss of denoising."""

    causal: float
    label: float = 0  # of a decision's one token
    grammar: float = 0  # of words that are out of place in a scene
    history: float = 0  # of writing the context's own replies from left to right


def interchangeable_tokens(vocabulary: Vocabulary) -> Tensor:
    """[token, token]: whether a scene stays grammatical with one in the place of the other."""
    alike = torch.eye(VOCABULARY_SIZE, dtype=torch.bool)
    for row in SCENE:
        tokens = torch.tensor([vocabulary.encode([phrase]) for phrase in row])  # [phrases, 1]
        alike[tokens, tokens.T] = True
    return alike


def loss_of(
    model: DiffusionGemmaForBlockDiffusion, batch: list[Example], conditioned: bool, weights: LossWeights, alike: Tensor
) -> Tensor:
    """The same weights learn to denoise each block and to write it from left to right."""
    blocks = torch.tensor([each.block + [PAD] * (CANVAS - len(each.block)) for each in batch])
    following = _padded([each.continuation for each in batch], side="right")
    contexts = _padded([each.context for each in batch], side="left")
    scales = torch.tensor([[each.noise_scale] for each in batch])
    denoised, written, context_states = _forward(model, contexts, blocks, following, scales, conditioned)

    loss = cross_entropy(denoised.flatten(0, 1), blocks.flatten())
    decisions = [index for index, each in enumerate(batch) if each.is_decision]
    if weights.label and decisions:
        label_loss = cross_entropy(denoised[decisions, 0], blocks[decisions, 0], reduction="sum") / len(batch)
        loss = loss + weights.label * label_loss
    causal_loss = cross_entropy(written.flatten(0, 1), following.flatten(), ignore_index=PAD, reduction="sum")
    loss = loss + weights.causal * causal_loss / blocks.numel()
    scenes = [index for index, each in enumerate(batch) if each.is_scene]
    if weights.grammar and scenes:
        denoised_slips = _grammar_loss(denoised[scenes], blocks[scenes], alike)
        written_slips = _grammar_loss(written[scenes], following[scenes], alike)
        loss = loss + weights.grammar * (denoised_slips + written_slips) / blocks.numel()
    if weights.history and any(each.replied for each in batch):
        loss = loss + weights.history * _history_loss(model, batch, contexts, context_states) / blocks.numel()
    return loss


def _history_loss(
    model: DiffusionGemmaForBlockDiffusion, batch: list[Example], contexts: Tensor, states: Tensor
) -> Tensor:
    """The context has been encoded anyway, so learning from the replies in it costs next to nothing."""
    replied = torch.zeros_like(contexts, dtype=torch.bool)
    for row, example in enumerate(batch):
        padding = contexts.shape[1] - len(example.context)
        replied[row, [padding + place for place in example.replied]] = True
    states_before = states[:, :-1][replied[:, 1:]]
    return cross_entropy(_causal_logits(model, states_before), contexts[replied], reduction="sum")


def _grammar_loss(logits: Tensor, targets: Tensor, alike: Tensor) -> Tensor:
    """Counts only words that are out of place. A scene's cross-entropy is mostly the luck of which word was drawn."""
    fitting = logits.log_softmax(-1).masked_fill(~alike[targets], -math.inf).logsumexp(-1)
    return -fitting[targets != PAD].sum()


def _forward(
    model: DiffusionGemmaForBlockDiffusion,
    contexts: Tensor,
    blocks: Tensor,
    following: Tensor,
    scales: Tensor,
    conditioned: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Logits for `blocks` from noisy canvases, logits for `following` from left to right, and the contexts' states."""
    encoded = model.model.encoder(input_ids=contexts, attention_mask=contexts != PAD)
    visible = torch.cat([contexts != PAD, torch.ones_like(blocks, dtype=torch.bool)], dim=1)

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
    return denoised, _causal_logits(model, hidden), encoded.last_hidden_state


def _causal_logits(model: DiffusionGemmaForBlockDiffusion, hidden: Tensor) -> Tensor:
    softcap = model.config.text_config.final_logit_softcapping
    return (model.lm_head(hidden) / softcap).tanh() * softcap


def _padded(rows: list[list[int]], side: str) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=PAD, padding_side=side)


def _with_noise(blocks: Tensor, scales: Tensor) -> Tensor:
    share = (scales * torch.rand(len(blocks), 1)).clamp(max=1)
    is_noise = torch.rand(blocks.shape) < share
    return torch.where(is_noise, torch.randint(VOCABULARY_SIZE, blocks.shape), blocks)
