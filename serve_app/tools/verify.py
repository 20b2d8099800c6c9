"""Compare Easel's logits and speed with transformers' on a checkpoint. Exits with 1 on a mismatch."""

import argparse
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.formats import FORMATS, SETTING_FORMATS
from serve_app.conversation import Conversation, Image, Message, Text, Tool
from serve_app.engine.loading.loader import load, load_reference
from serve_app.engine.options import EngineOptions
from serve_app.engine.startup import build_core, describe_engine, warm_up
from serve_app.errors import RequestError, StartupError
from serve_app.gemma.prompt.render import Prompt, render
from serve_app.gemma.vocabulary import Vocabulary
from serve_app.jobs import DecodedImage
from serve_app.tools.contestants import Easel, Transformers
from serve_app.tools.hardware import free_memory
from serve_app.tools.logits import our_logits, reference_logits, reference_logits_with_images
from serve_app.tools.report import Report, Row

_WEATHER = Tool("get_weather", "Get the weather for a city.", {"properties": {"city": {"type": "string"}}})
_LOG = " ".join(f"On day {day} the ferry left at {6 + day % 5} with {day * 7 % 90} aboard." for day in range(80))
_IMAGES = {Image("noise"): DecodedImage(random.Random(0).randbytes(3 * 288 * 192), 288, 192, 24, digest=b"noise")}
_CONVERSATIONS = {
    "question": Conversation([Message("user", [Text("Why is the sea salty?")])]),
    "tool": Conversation([Message("user", [Text("What is the weather in Cork?")])], [_WEATHER], thinking=True),
    "past the window": Conversation([Message("user", [Text(f"{_LOG} Sum up this log.")])]),
    "image": Conversation([Message("user", [*_IMAGES, Text("What is this?")])]),
}
_TIMED_CONTEXT = 64
_TIMED_STEPS = 5
# Two right implementations differ by rounding, and by more where it tips a row to another expert. So the limits are
# multiples of how far transformers is from itself with another attention kernel, within these bounds.
_NOISE_MULTIPLE = 3
_LEAST_LIMIT = {"float32": 1e-3, "half": 0.03, "fp8": 0.15, "4 bits": 0.35}  # for the median position
_GREATEST_LIMIT = 0.5
_LEAST_WRONG = {"float32": 0.05, "half": 0.5, "fp8": 0.7, "4 bits": 0.95}  # for any one position
_SURELY_WRONG = 0.95  # Logits that have nothing to do with the right ones are at 1 or more.
_MOST_WRONG = 0.05  # of the positions, however noisy transformers is


@dataclass(frozen=True)
class _Probe:
    prompt: Prompt
    canvas: list[int]
    expected: Tensor
    noise: Tensor


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="easel verify", description=__doc__)
    parser.add_argument("model", help="a folder, a hub id or easel-demo")
    parser.add_argument("--revision", help="a branch, tag or commit of the hub's MODEL")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float16", "float32"], default="auto")
    parser.add_argument("--quantization", choices=SETTING_FORMATS, help="compare ours so with theirs unquantised")
    parser.add_argument("--dense-quantization", choices=["fp8"], help="likewise")
    parser.add_argument("--sparse-conditioning", action="store_true", help="compare ours so with theirs exact")
    parser.add_argument("--gpus-per-replica", type=int, default=1)
    parser.add_argument("--reference", help="the checkpoint for transformers, if MODEL is quantised")
    parser.add_argument("--kernels", choices=["auto", "triton", "torch"], default="auto")
    return parser


def main(arguments: list[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    report = Report()
    options = EngineOptions(
        device=args.device,
        dtype=args.dtype,
        quantization=args.quantization,
        dense_quantization=args.dense_quantization,
        sparse_conditioning=args.sparse_conditioning,
        gpus_per_replica=args.gpus_per_replica,
        kernels=args.kernels,
    )
    try:
        checkpoint = Checkpoint(args.model, revision=args.revision).pinned()
        reference = checkpoint
        if args.reference:
            reference = Checkpoint(args.reference).pinned()
        for row in compare(checkpoint, reference, options):
            report.add(row)
    except (StartupError, RequestError) as error:
        print(f"Cannot verify: {error}", file=sys.stderr)
        return 2
    if not all(row.get("agrees", True) for row in report.rows):
        print("\nMISMATCH: do not rely on this.")
        return 1
    print("\nEasel agrees with transformers.")
    return 0


def compare(checkpoint: Checkpoint, reference: Checkpoint, options: EngineOptions) -> Iterator[Row]:
    """One model is in memory at a time."""
    checkpoint.check()
    uses_triton = options.kernels == "triton" or (options.kernels != "torch" and options.device != "cpu")
    if options.sparse_conditioning and not uses_triton:
        raise StartupError("--sparse-conditioning needs Triton's kernels, so here there would be nothing to compare")
    if reference.expert_format() != "plain":
        raise StartupError("the checkpoint is quantised: name its unquantised original with --reference")
    options = replace(options, image_convention="transformers")
    formats = checkpoint.expert_format(), options.quantization, options.dense_quantization
    bits = min(FORMATS[format or "plain"].bits for format in formats)
    model = load_reference(reference, options, offload=bits < 16 and options.device == "cuda")
    precision = _precision(bits, model.dtype)
    vocabulary = Vocabulary.of(checkpoint)
    theirs = Transformers(model).step_ms(_TIMED_CONTEXT, _TIMED_STEPS)
    probes = {
        name: _probe(model, render(each, vocabulary, _IMAGES, image_margins=False), checkpoint.image_settings())
        for name, each in _CONVERSATIONS.items()
        if find_spec("PIL") or not each.images
    }
    del model
    free_memory()

    core = build_core(load(checkpoint, options), options)
    warm_up(core, options)
    yield {"scenario": "backends", **describe_engine(core)["backends"]}
    for name, probe in probes.items():
        tokens = probe.prompt.tokens
        found = our_logits(core, tokens, probe.canvas, images=probe.prompt.images)[: len(probe.expected)].cpu()
        yield {"scenario": "logits", "prompt": name, "tokens": len(tokens), **_judge(found, probe, precision)}
    ours = Easel(core).step_ms(_TIMED_CONTEXT, _TIMED_STEPS)
    yield {"scenario": "step", "ms": ours, "transformers_ms": theirs, "speedup": theirs / ours}


def _precision(bits: int, dtype: torch.dtype) -> str:
    """The name under which the limits are listed. `bits` is the width of the narrowest weights."""
    if bits == 4:
        return "4 bits"
    if bits == 8:
        return "fp8"
    if dtype == torch.float32:
        return "float32"
    return "half"


def _probe(model: Any, prompt: Prompt, image_settings: dict[str, Any]) -> _Probe:
    canvas = random.Random(0).choices(range(model.config.text_config.vocab_size), k=model.config.canvas_length)
    logits = []
    for kernel in ("eager", "sdpa"):
        model.set_attn_implementation(kernel)
        if prompt.images:
            found = reference_logits_with_images(model, prompt.tokens, canvas, prompt.images, image_settings)
        else:
            found = reference_logits(model, prompt.tokens, canvas)
        logits.append(found.cpu())
    return _Probe(prompt, canvas, logits[1], _errors(*logits))


def _judge(found: Tensor, probe: _Probe, precision: str) -> Row:
    """The median shows an error in every position, and the count of wrong ones an error in a few."""
    errors = _errors(found, probe.expected)
    error = _worst_median(errors)
    noise = _worst_median(probe.noise)
    limit = min(max(_NOISE_MULTIPLE * noise, _LEAST_LIMIT[precision]), _GREATEST_LIMIT)
    wrong_above = min(max(_NOISE_MULTIPLE * probe.noise.max().item(), _LEAST_WRONG[precision]), _SURELY_WRONG)
    wrong = int((errors > wrong_above).any(dim=0).sum())
    # Where rounding alone can make a position look wrong, a few such positions show nothing.
    allowed = int(_MOST_WRONG * len(probe.canvas)) if wrong_above == _SURELY_WRONG else 0
    return {
        "same_best_token": (found.argmax(dim=-1) == probe.expected.argmax(dim=-1)).float().mean().item(),
        "error": error,
        "their_own_noise": noise,
        "limit": limit,
        "worst_position": errors.max().item(),
        "wrong_positions": wrong,
        "allowed": allowed,
        "agrees": error <= limit and wrong <= allowed,
    }


def _worst_median(errors: Tensor) -> float:
    """The median position's error, in the step where that is largest."""
    return errors.median(dim=-1).values.max().item()


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """[steps, canvas]: each position's distance, as a share of its logits' spread. A NaN is infinitely far."""
    spread = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
    return ((found - expected).norm(dim=-1) / spread).nan_to_num(nan=torch.inf, posinf=torch.inf)


if __name__ == "__main__":
    sys.exit(main())
