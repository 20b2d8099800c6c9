"""Train the demo checkpoint: python -m serve_app.demo.train [FOLDER]"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import DiffusionGemmaForBlockDiffusion

from serve_app.conversation import ToolCall
from serve_app.demo.lessons import PHRASES, Lesson, draw_lesson, unfinished_json
from serve_app.demo.muon import Muon
from serve_app.gemma import blank
from serve_app.gemma.prompt import OPEN_THOUGHT, render, write_parts
from serve_app.gemma.vocabulary import Control, Vocabulary

CANVAS = 32
BATCH = 16
PAD = blank.SPECIAL_TOKENS.index("<pad>")
# Whole tokens for the prompt's boilerplate, which makes each lesson much cheaper to learn from.
WORDS = [
    *("system\n", "user\n", "model\n", "thought\n", "declaration:", "call:", "response:", "get_weather"),
    *("{description:", ",parameters:{properties:{", "city:", "type:", "STRING", "OBJECT", "required:[", "{value:"),
    *PHRASES,
]
SHAPE = {
    "vocab_size": blank.BASE_VOCABULARY_SIZE + len(WORDS),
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

Example = tuple[list[int], list[int]]  # the tokens before a block, and the block


def example_of(lesson: Lesson, vocabulary: Vocabulary, random: Random) -> Example:
    prompt = render(lesson.conversation, vocabulary)
    # It is too small to learn JSON, so it learns to stop, and leave the rest to the grammar.
    if random.random() < 0.03:
        thought: list[Any] = write_parts(lesson.reply[:-1])[len(OPEN_THOUGHT) if prompt.opens_thought else 0 :]
        begun = vocabulary.encode([*thought, unfinished_json(random)])
        return prompt.tokens + begun, [vocabulary.id(Control.END_TURN)] + [PAD] * (CANVAS - 1)
    pieces: list[Any] = write_parts(lesson.reply)[len(OPEN_THOUGHT) if prompt.opens_thought else 0 :]
    reply = vocabulary.encode([*pieces, Control.RESULT if isinstance(lesson.reply[-1], ToolCall) else Control.END_TURN])
    start = 0 if random.random() < 0.2 else random.randrange(0, len(reply), CANVAS)
    if isinstance(lesson.reply[0], ToolCall) and random.random() < 0.4:  # A forced call is started for the model.
        opening = random.choice(["call:", "call:get_weather{", "call:get_weather{"])
        start = len(vocabulary.encode([Control.CALL, opening]))
    block = reply[start : start + CANVAS]
    return prompt.tokens + reply[:start], block + [PAD] * (CANVAS - len(block))


def batches(vocabulary: Vocabulary, random: Random, updates: int) -> Iterator[list[Example]]:
    """Examples of like length share a batch, so that little of it is padding. Clutter grows as training goes on."""
    for update in range(0, updates, 4):
        lessons = [draw_lesson(random, cluttered=random.random() < 0.7 * update / updates) for _ in range(4 * BATCH)]
        pool = [example_of(lesson, vocabulary, random) for lesson in lessons]
        pool.sort(key=lambda example: len(example[0]) * random.uniform(0.8, 1.2))
        yield from (pool[start : start + BATCH] for start in random.sample(range(0, len(pool), BATCH), 4))


def with_noise(blocks: Tensor) -> Tensor:
    """Most canvases are pure noise: with much of the answer in sight, the model never learns to read the prompt."""
    share = (3 * torch.rand(len(blocks), 1)).clamp(max=1)
    noise = torch.randint(blank.BASE_VOCABULARY_SIZE + len(WORDS), blocks.shape)
    return torch.where(torch.rand(blocks.shape) < share, noise, blocks)


def loss_of(model: DiffusionGemmaForBlockDiffusion, batch: list[Example], conditioned: bool) -> Tensor:
    width = max(len(context) for context, _ in batch)
    contexts = torch.tensor([[PAD] * (width - len(context)) + context for context, _ in batch])
    blocks = torch.tensor([block for _, block in batch])
    cache = model.model.encoder(input_ids=contexts, attention_mask=contexts != PAD).cache
    visible = torch.cat([contexts != PAD, torch.ones_like(blocks, dtype=torch.bool)], dim=1)

    def denoise(conditioning: Tensor | None) -> Tensor:
        inputs = {"decoder_input_ids": with_noise(blocks), "self_conditioning_logits": conditioning}
        return model(cache=cache, decoder_attention_mask=visible, **inputs).logits

    with torch.no_grad():
        conditioning = denoise(None) / 0.7 if conditioned else None
    return cross_entropy(denoise(conditioning).flatten(0, 1), blocks.flatten())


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
    data = batches(Vocabulary(folder / "tokenizer.json", folder / "tokenizer_config.json"), Random(seed), updates)
    model = new_model()
    optimizers = optimizers_for(model)

    def rate(update: int) -> float:
        return min((update + 1) / 50, 1, (1 - update / updates) / 0.6)

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    started, losses = time.monotonic(), []
    for update in range(1, updates + 1):
        loss = loss_of(model, next(data), conditioned=update % 4 == 0)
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
    model.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "easel-demo")
    parser.add_argument("--updates", type=int, default=2800)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)  # A second adds little at this size, and would change the rounding.
    train(args.folder, args.updates, args.seed)


if __name__ == "__main__":
    main()
