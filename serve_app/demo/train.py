"""Train the demo checkpoint: python -m serve_app.demo.train [FOLDER]

A run with the defaults is the recipe of the bundled weights, but they were not made in one run. Stages 1 and 2 made an
earlier checkpoint. Stage 3 went on from that, and stage 4 from stage 3, each in a process of its own. A stage takes
only the weights from the one before, so that makes no difference, though another CPU or torch may round differently.
"""

import argparse
import math
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from transformers import DiffusionGemmaForBlockDiffusion

from serve_app.demo.examples import Example, Kind, draw_example
from serve_app.demo.loss import LossWeights, interchangeable_tokens, loss_of
from serve_app.demo.muon import Muon
from serve_app.demo.shape import CANVAS, SHAPE, WORDS
from serve_app.gemma import blank
from serve_app.gemma.vocabulary import Vocabulary

UPDATES = 4400  # in the first stage
BATCH = 16
MATRIX_RATE = 0.02
EMBEDDING_RATE = 4e-3
SCALE_RATE = 0.02
ADAM_BETAS = (0.9, 0.98)
WARM_UP_UPDATES = 50
MAX_GRADIENT_NORM = 1.0
FIRST_ATTENTION_SCALE = 0.9
MOST_CLUTTER = 0.7  # the share of lessons that are cluttered by the end of a stage
LENGTH_JITTER = (0.8, 1.2)  # Without it, a batch would often hold only one topic.
CONDITION_EVERY = 4  # updates
REPORT_EVERY = 100  # updates


class TrainingStage(NamedTuple):
    updates: int
    rate: float  # as a share of the full learning rates
    mix: dict[Kind, int]  # the weight of each kind of example
    loss_weights: LossWeights
    cool_down: float = 0.6  # the share of the updates over which the rate falls to nothing
    first_clutter: float = MOST_CLUTTER
    pooled_batches: int = 4  # Sorting more of them together by length leaves less padding.


STAGES = [
    TrainingStage(
        updates=UPDATES,
        rate=1,
        mix={"lesson": 86, "json": 6, "decision": 6, "gap": 2},
        loss_weights=LossWeights(causal=0.5),
        first_clutter=0,
    ),
    # A decision is one token of a canvas, too little to be learnt among the rest. So this stage stresses it.
    TrainingStage(
        updates=880,
        rate=0.35,
        mix={"lesson": 86, "json": 6, "decision": 50, "gap": 2},
        loss_weights=LossWeights(causal=0.5, label=0.5),
    ),
    # So far no lesson came after a scene, the story or the profile, or after more than one exchange.
    TrainingStage(
        updates=700,
        rate=0.3,
        mix={"lesson": 20, "json": 3, "decision": 7, "gap": 2, "untidy follow-up": 68},
        loss_weights=LossWeights(causal=1, label=0.25, grammar=3),
        cool_down=0,
        pooled_batches=12,
    ),
    # Causal decoding draws every token at temperature 1, so the last stage makes the model sure of its replies.
    TrainingStage(
        updates=1000,
        rate=0.25,
        mix={"lesson": 14, "json": 2, "decision": 6, "gap": 2, "follow-up": 76},
        loss_weights=LossWeights(causal=1, label=0.25, grammar=3, history=0.5),
        cool_down=1,
        pooled_batches=12,
    ),
]


def batches(vocabulary: Vocabulary, random: Random, updates: int, stage: TrainingStage) -> Iterator[list[Example]]:
    """Examples of like length share a batch, so that little of it is padding. Clutter grows as training goes on."""
    for update in range(0, updates, stage.pooled_batches):
        clutter = max(MOST_CLUTTER * update / updates, stage.first_clutter)
        pool = []
        for _ in range(stage.pooled_batches * BATCH):
            cluttered = random.random() < clutter
            pool.append(draw_example(vocabulary, random, cluttered, stage.mix))
        pool.sort(key=lambda example: len(example.context) * random.uniform(*LENGTH_JITTER))
        for start in random.sample(range(0, len(pool), BATCH), stage.pooled_batches):
            yield pool[start : start + BATCH]


def new_model() -> DiffusionGemmaForBlockDiffusion:
    config = blank.model_config(CANVAS, **SHAPE)
    model = DiffusionGemmaForBlockDiffusion._from_config(config, experts_implementation="eager")
    model.generation_config = blank.generation_config()
    model.generation_config.max_new_tokens = 1024  # It has little to say, and now and then forgets to stop.
    for name, weight in model.named_parameters():
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            torch.nn.init.constant_(weight, FIRST_ATTENTION_SCALE)  # Attention has no scale but these.
    return model


def optimizers_for(model: DiffusionGemmaForBlockDiffusion) -> list[torch.optim.Optimizer]:
    matrices = [weight for name, weight in model.named_parameters() if weight.dim() > 1 and "embed" not in name]
    embeddings = [weight for name, weight in model.named_parameters() if weight.dim() > 1 and "embed" in name]
    scales = [weight for weight in model.parameters() if weight.dim() < 2]
    groups = [{"params": embeddings, "lr": EMBEDDING_RATE}, {"params": scales, "lr": SCALE_RATE}]
    return [Muon(matrices, lr=MATRIX_RATE), torch.optim.AdamW(groups, betas=ADAM_BETAS, weight_decay=0, fused=True)]


def train(folder: Path, updates: int, seed: int, first_stage: int = 1, snapshots: Path | None = None) -> None:
    """Stages count from 1. To begin at a later one, `folder` must hold the weights that the one before left."""
    torch.manual_seed(seed)
    model = new_model()
    if first_stage > 1:
        saved = DiffusionGemmaForBlockDiffusion.from_pretrained(folder, local_files_only=True)
        model.load_state_dict(saved.state_dict())
    blank.save_tokenizer(folder, WORDS)
    vocabulary = Vocabulary(folder / "tokenizer.json", folder / "tokenizer_config.json")
    for index in range(first_stage - 1, len(STAGES)):
        stage = STAGES[index]
        # A stage has its own seed and optimisers, so the weights are all that it takes from the one before.
        if index:
            torch.manual_seed(seed + index)
        stage_updates = math.ceil(stage.updates * updates / UPDATES)
        run_stage(model, vocabulary, stage, stage_updates, Random(seed + index), snapshots)
        model.save_pretrained(folder)
        print(f"stage {index + 1} of {len(STAGES)} is saved in {folder}", flush=True)


def run_stage(
    model: DiffusionGemmaForBlockDiffusion,
    vocabulary: Vocabulary,
    stage: TrainingStage,
    updates: int,
    random: Random,
    snapshots: Path | None,
) -> None:
    data = batches(vocabulary, random, updates, stage)
    optimizers = optimizers_for(model)
    alike = interchangeable_tokens(vocabulary)

    def rate(update: int) -> float:
        warming_up = (update + 1) / WARM_UP_UPDATES
        share = min(warming_up, 1)
        if stage.cool_down:
            share = min(share, (1 - update / updates) / stage.cool_down)
        return stage.rate * share

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    started = time.monotonic()
    losses = []
    for update in range(1, updates + 1):
        conditioned = update % CONDITION_EVERY == 0
        loss = loss_of(model, next(data), conditioned, stage.loss_weights, alike)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        losses.append(loss.item())
        if update % REPORT_EVERY == 0:
            mean_loss = sum(losses[-REPORT_EVERY:]) / REPORT_EVERY
            print(f"update {update}: loss {mean_loss:.4f}, {time.monotonic() - started:.0f} s", flush=True)
            if snapshots:
                model.save_pretrained(snapshots)
                blank.save_tokenizer(snapshots, WORDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "easel-demo")
    parser.add_argument(
        "--updates", type=int, default=UPDATES, help="in the first stage; the others keep in proportion"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--from-stage",
        type=int,
        choices=range(1, len(STAGES) + 1),
        default=1,
        help="go on from the weights in the folder, which must be those that the stage before left",
    )
    parser.add_argument("--snapshots", type=Path, help=f"a folder for a checkpoint every {REPORT_EVERY} updates")
    args = parser.parse_args()
    if args.from_stage > 1 and not (args.folder / "model.safetensors").is_file():
        parser.error(f"{args.folder} holds no weights to go on from")
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)  # A second adds little at this size, and would change the rounding.
    train(args.folder, args.updates, args.seed, args.from_stage, args.snapshots)


if __name__ == "__main__":
    main()
