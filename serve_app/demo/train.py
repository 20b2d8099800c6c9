"""Train the demo checkpoint: python -m serve_app.demo.train [FOLDER]"""

import argparse
import math
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import DiffusionGemmaForBlockDiffusion

from serve_app.conversation import ToolCall
from serve_app.demo import exercises, lessons
from serve_app.demo.exercises import draw_decision, draw_gap
from serve_app.demo.lessons import Lesson, draw_lesson, split_json
from serve_app.demo.muon import Muon
from serve_app.gemma import blank
from serve_app.gemma.prompt.decisions import question_section, state_section
from serve_app.gemma.prompt.render import OPEN_THOUGHT, encode_sections, render, write_parts
from serve_app.gemma.vocabulary import Control, Vocabulary

CANVAS = 32
BATCH = 16
CAUSAL_WEIGHT = 0.5
PAD = blank.SPECIAL_TOKENS.index("<pad>")
# Whole tokens for the prompt's boilerplate, which makes each lesson much cheaper to learn from.
_PIECES = [
    *("system\n", "user\n", "model\n", "thought\n", "declaration:", "call:", "response:", "get_weather"),
    *("{description:", ",parameters:{properties:{", "city:", "type:", "STRING", "OBJECT", "required:[", "{value:"),
    *lessons.PHRASES,
    *exercises.PHRASES,
]
WORDS = list(dict.fromkeys(_PIECES))
VOCABULARY_SIZE = blank.BASE_VOCABULARY_SIZE + len(WORDS)
SHAPE = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention"],
    "sliding_window": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "global_head_dim": 32,
    "num_experts": 2,
    "top_k_experts": 1,
    "moe_intermediate_size": 32,
    "max_position_embeddings": 32768,
    # Fast rotations tell neighbouring letters apart, and the unrotated rest finds a token at any distance.
    "rope_parameters": {
        kind: {"rope_type": "proportional", "partial_rotary_factor": 0.75, "rope_theta": 60.0}
        for kind in ("sliding_attention", "full_attention")
    },
}


class Stage(NamedTuple):
    share: float  # of the updates
    rate: float
    decisions: int  # their weight among the examples, beside 94 for the rest
    label_weight: float
    first_clutter: float


# A decision is one token of a canvas, too little to be learnt among the rest. So a second stage stresses it.
STAGES = [Stage(1, 1, 6, 0, 0), Stage(0.2, 0.35, 50, 0.5, 1)]


class Example(NamedTuple):
    context: list[int]
    block: list[int]  # what a canvas after the context should become
    continuation: list[int]  # what causal decoding should write there
    noise_scale: float = 3  # Most canvases are pure noise: with the answer in sight, it never learns to read a prompt.
    is_decision: bool = False

    @classmethod
    def of(cls, prompt: list[int], reply: list[int], start: int = 0) -> "Example":
        block = reply[start : start + CANVAS]
        return cls(prompt + reply[:start], block, block)


def draw_example(vocabulary: Vocabulary, random: Random, cluttered: bool, decisions: int) -> Example:
    kind = random.choices(["lesson", "json", "decision", "gap"], [86, 6, decisions, 2])[0]
    if kind == "decision":
        state, question, label = draw_decision(random)
        prompt, _ = encode_sections([state_section([state]), question_section(question)], vocabulary, {}, True)
        return Example.of(prompt.tokens, vocabulary.encode([label, Control.END_TURN]))._replace(is_decision=True)
    if kind == "gap":
        gap, middle = draw_gap(random)
        return Example.of(render(gap.conversation, vocabulary).tokens, vocabulary.encode([middle, Control.END_TURN]))
    return (example_of if kind == "lesson" else json_example)(draw_lesson(random, cluttered), vocabulary, random)


def example_of(lesson: Lesson, vocabulary: Vocabulary, random: Random) -> Example:
    prompt = render(lesson.conversation, vocabulary)
    pieces: list[Any] = write_parts(lesson.reply)[len(OPEN_THOUGHT) if prompt.opens_thought else 0 :]
    reply = vocabulary.encode([*pieces, Control.RESULT if isinstance(lesson.reply[-1], ToolCall) else Control.END_TURN])
    # A canvas that drafts for causal decoding may start anywhere.
    starts = [0, random.randrange(0, len(reply), CANVAS), random.randrange(len(reply))]
    start = random.choices(starts, [2, 6, 2])[0]
    if isinstance(lesson.reply[0], ToolCall) and random.random() < 0.4:  # A forced call is started for the model.
        opening = random.choice(["call:", "call:get_weather{", "call:get_weather{"])
        start = len(vocabulary.encode([Control.CALL, opening]))
    example = Example.of(prompt.tokens, reply, start)
    # Where many replies are right, it must learn to go by the tokens that it has already kept.
    return example._replace(noise_scale=1.1) if lesson.is_open_ended else example


def json_example(lesson: Lesson, vocabulary: Vocabulary, random: Random) -> Example:
    """It is too small to fill a canvas with JSON, so it learns to stop and leave the rest to the grammar."""
    prompt = render(lesson.conversation, vocabulary)
    thought: list[Any] = write_parts(lesson.reply[:-1])[len(OPEN_THOUGHT) if prompt.opens_thought else 0 :]
    begun, rest = split_json(random)
    context = prompt.tokens + vocabulary.encode([*thought, begun])
    stop = vocabulary.id(Control.END_TURN)
    return Example(context, [stop], [*vocabulary.encode([rest]), stop][:CANVAS])


def batches(vocabulary: Vocabulary, random: Random, updates: int, stage: Stage) -> Iterator[list[Example]]:
    """Examples of like length share a batch, so that little of it is padding. Clutter grows as training goes on."""
    for update in range(0, updates, 4):
        clutter = max(0.7 * update / updates, 0.7 * stage.first_clutter)
        pool = [draw_example(vocabulary, random, random.random() < clutter, stage.decisions) for _ in range(4 * BATCH)]
        pool.sort(key=lambda example: len(example.context) * random.uniform(0.8, 1.2))
        yield from (pool[start : start + BATCH] for start in random.sample(range(0, len(pool), BATCH), 4))


def with_noise(blocks: Tensor, scales: Tensor) -> Tensor:
    share = (scales * torch.rand(len(blocks), 1)).clamp(max=1)
    return torch.where(torch.rand(blocks.shape) < share, torch.randint(VOCABULARY_SIZE, blocks.shape), blocks)


def loss_of(
    model: DiffusionGemmaForBlockDiffusion, batch: list[Example], conditioned: bool, label_weight: float
) -> Tensor:
    """The same weights learn to denoise each block and to write it from left to right."""
    contexts = pad_sequence([torch.tensor(each.context) for each in batch], True, PAD, padding_side="left")
    blocks = torch.tensor([each.block + [PAD] * (CANVAS - len(each.block)) for each in batch])
    encoded = model.model.encoder(input_ids=contexts, attention_mask=contexts != PAD)
    visible = torch.cat([contexts != PAD, torch.ones_like(blocks, dtype=torch.bool)], dim=1)
    scales = torch.tensor([[each.noise_scale] for each in batch])

    def denoise(conditioning: Tensor | None) -> Tensor:
        inputs = {"decoder_input_ids": with_noise(blocks, scales), "self_conditioning_logits": conditioning}
        return model(cache=encoded.cache, decoder_attention_mask=visible, **inputs).logits

    with torch.no_grad():
        conditioning = denoise(None) / 0.7 if conditioned else None
    denoised = denoise(conditioning)
    decisions = [index for index, each in enumerate(batch) if each.is_decision]
    denoising_loss = cross_entropy(denoised.flatten(0, 1), blocks.flatten())
    if label_weight and decisions:
        label_loss = cross_entropy(denoised[decisions, 0], blocks[decisions, 0], reduction="sum") / len(batch)
        denoising_loss = denoising_loss + label_weight * label_loss

    following = pad_sequence([torch.tensor(each.continuation) for each in batch], True, PAD)
    mask = visible[:, : contexts.shape[1] + following.shape[1]]
    hidden = model.model.encoder(input_ids=following, attention_mask=mask, cache=encoded.cache).last_hidden_state
    hidden = torch.cat([encoded.last_hidden_state[:, -1:], hidden[:, :-1]], dim=1)
    softcap = model.config.text_config.final_logit_softcapping
    logits = (model.lm_head(hidden) / softcap).tanh() * softcap
    causal_loss = cross_entropy(logits.flatten(0, 1), following.flatten(), ignore_index=PAD, reduction="sum")
    return denoising_loss + CAUSAL_WEIGHT * causal_loss / blocks.numel()


def new_model() -> DiffusionGemmaForBlockDiffusion:
    config = blank.model_config(CANVAS, **SHAPE)
    model = DiffusionGemmaForBlockDiffusion._from_config(config, experts_implementation="eager")
    model.generation_config = blank.generation_config()
    model.generation_config.max_new_tokens = 1024  # It has little to say, and now and then forgets to stop.
    for name, weight in model.named_parameters():
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            torch.nn.init.constant_(weight, 0.9)  # Attention has no scale but these.
    return model


def optimizers_for(model: DiffusionGemmaForBlockDiffusion) -> list[torch.optim.Optimizer]:
    matrices = [weight for name, weight in model.named_parameters() if weight.dim() > 1 and "embed" not in name]
    embeddings = [weight for name, weight in model.named_parameters() if weight.dim() > 1 and "embed" in name]
    scales = [weight for weight in model.parameters() if weight.dim() < 2]
    groups = [{"params": embeddings, "lr": 4e-3}, {"params": scales, "lr": 0.02}]
    return [Muon(matrices, lr=0.02), torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)]


def train(folder: Path, updates: int, seed: int) -> None:
    torch.manual_seed(seed)
    blank.save_tokenizer(folder, WORDS)
    vocabulary = Vocabulary(folder / "tokenizer.json", folder / "tokenizer_config.json")
    model = new_model()
    for index, stage in enumerate(STAGES):
        if index:
            torch.manual_seed(seed + index)
        run_stage(model, vocabulary, stage, math.ceil(stage.share * updates), Random(seed + index))
    model.save_pretrained(folder)


def run_stage(
    model: DiffusionGemmaForBlockDiffusion, vocabulary: Vocabulary, stage: Stage, updates: int, random: Random
) -> None:
    data = batches(vocabulary, random, updates, stage)
    optimizers = optimizers_for(model)

    def rate(update: int) -> float:
        return stage.rate * min((update + 1) / 50, 1, (1 - update / updates) / 0.6)

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    started = time.monotonic()
    losses = []
    for update in range(1, updates + 1):
        loss = loss_of(model, next(data), update % 4 == 0, stage.label_weight)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        losses.append(loss.item())
        if update % 100 == 0:
            print(
                f"update {update}: loss {sum(losses[-100:]) / 100:.4f}, {time.monotonic() - started:.0f} s", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "easel-demo")
    parser.add_argument("--updates", type=int, default=4400)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)  # A second adds little at this size, and would change the rounding.
    train(args.folder, args.updates, args.seed)


if __name__ == "__main__":
    main()
