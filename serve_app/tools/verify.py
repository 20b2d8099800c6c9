"""Compare Easel's logits and speed with transformers' on a checkpoint. Exits with 1 on a mismatch."""

import argparse
import random
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from serve_app.checkpoint import Checkpoint
from serve_app.conversation import Conversation, Message, Text, Tool
from serve_app.engine.core import Core
from serve_app.engine.loading.loader import load, load_reference
from serve_app.engine.options import EngineOptions
from serve_app.errors import StartupError
from serve_app.gemma.prompt import render
from serve_app.gemma.vocabulary import Vocabulary
from serve_app.tools.contestants import Easel, Transformers, step_ms
from serve_app.tools.hardware import free_memory
from serve_app.tools.logits import our_logits, reference_logits
from serve_app.tools.report import tables

_WEATHER = Tool("get_weather", "Get the weather for a city.", {"properties": {"city": {"type": "string"}}})
_LOG = " ".join(f"On day {day} the ferry left at {6 + day % 5} with {day * 7 % 90} aboard." for day in range(80))
_CONVERSATIONS = {
    "question": Conversation([Message("user", [Text("Why is the sea salty?")])]),
    "tool": Conversation([Message("user", [Text("What is the weather in Cork?")])], [_WEATHER], thinking=True),
    "past the window": Conversation([Message("user", [Text(f"{_LOG} Sum up this log.")])]),
}
# Two right implementations differ by rounding, and by more where it tips a row to another expert. So the limit is a
# multiple of how far transformers is from itself with another attention kernel, within these bounds.
_NOISE_MULTIPLE = 3
_LEAST_LIMIT = {"float32": 1e-3, "half": 0.03, "fp8": 0.15}
_GREATEST_LIMIT = 0.5


@dataclass(frozen=True)
class _Probe:
    prompt: list[int]
    canvas: list[int]
    expected: Tensor
    noise: float


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="easel verify", description=__doc__)
    parser.add_argument("model", help="a folder, a hub id or easel-demo")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float16", "float32"], default="auto")
    parser.add_argument("--quantization", choices=["fp8"], help="compare ours in FP8 with theirs unquantised")
    parser.add_argument("--gpus-per-replica", type=int, default=1)
    parser.add_argument("--reference", help="the checkpoint for transformers, if MODEL is quantised")
    args = parser.parse_args(arguments)
    options = EngineOptions(args.device, args.dtype, args.quantization, args.gpus_per_replica)
    try:
        rows = compare(Checkpoint(args.model), Checkpoint(args.reference or args.model), options)
    except StartupError as error:
        print(f"Cannot verify: {error}", file=sys.stderr)
        return 2
    agrees = all(row.get("agrees", True) for row in rows)
    print(tables(rows), "Easel agrees with transformers." if agrees else "MISMATCH: do not rely on this.", sep="\n\n")
    return 0 if agrees else 1


def compare(checkpoint: Checkpoint, reference: Checkpoint, options: EngineOptions) -> list[dict[str, Any]]:
    """One model is in memory at a time."""
    checkpoint.check()
    if reference.config().get("quantization_config"):
        raise StartupError("the checkpoint is quantised: name its unquantised original with --reference")
    quantized = bool(options.quantization or checkpoint.config().get("quantization_config"))
    model = load_reference(reference, options, offload=quantized and options.device == "cuda")
    least = _LEAST_LIMIT["fp8" if quantized else "float32" if model.dtype == torch.float32 else "half"]
    vocabulary = Vocabulary.of(checkpoint)
    theirs = step_ms(Transformers(model), 64, 1, steps=5, repeats=1)
    probes = {name: _probe(model, render(each, vocabulary).tokens) for name, each in _CONVERSATIONS.items()}
    del model
    free_memory()

    loaded = load(checkpoint, options)
    core, rows = Core(loaded, options), []
    for name, probe in probes.items():
        found = our_logits(core.backends, probe.prompt, probe.canvas).cpu()
        error, limit = _error(found, probe.expected), min(max(_NOISE_MULTIPLE * probe.noise, least), _GREATEST_LIMIT)
        same = (found.argmax(dim=-1) == probe.expected.argmax(dim=-1)).float().mean().item()
        row = {"scenario": "logits", "prompt": name, "tokens": len(probe.prompt), "same_best_token": same}
        rows.append(row | {"error": error, "their_own_noise": probe.noise, "limit": limit, "agrees": error <= limit})
    ours = step_ms(Easel(core, loaded.denoising.canvas_length), 64, 1, steps=5, repeats=1)
    speed = {"scenario": "step", "ms": ours, "transformers_ms": theirs, "speedup": theirs / ours}
    return [*rows, speed | {"backends": ", ".join(core.backends.names)}]


def _probe(model: Any, prompt: list[int]) -> _Probe:
    canvas = random.Random(0).choices(range(model.config.text_config.vocab_size), k=model.config.canvas_length)
    logits = []
    for kernel in ("eager", "sdpa"):
        model.set_attn_implementation(kernel)
        logits.append(reference_logits(model, prompt, canvas).cpu())
    return _Probe(prompt, canvas, logits[1], _error(*logits))


def _error(found: Tensor, expected: Tensor) -> float:
    """The median position's distance, as a share of its logits' spread, in the worse of the two steps."""
    spread = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
    return ((found - expected).norm(dim=-1) / spread).median(dim=-1).values.max().item()


if __name__ == "__main__":
    sys.exit(main())
