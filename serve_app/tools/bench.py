"""Time the engine beside transformers on the same random weights, or load-test a server with --url."""

import argparse
import json
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from serve_app.checkpoints.formats import SETTING_FORMATS
from serve_app.errors import StartupError
from serve_app.tools.batch_race import race
from serve_app.tools.load_test import Traffic, load_test
from serve_app.tools.neighbours import neighbour_rows
from serve_app.tools.report import Report, Row

_SCENARIOS: tuple[str, ...] = ("step", "prefill", "clients", "prefix", "long", "memory", "causal", "profile", "formats")
_SCENARIOS += ("load", "host", "http", "neighbours")
_NEED_RAY = {"http", "neighbours"}
_NEED_NO_WEIGHTS = {"host", "neighbours"}
_LAYOUTS = ("bf16", "fp8", "nvfp4", "int4")
_CONTEXTS = {"cpu": [1000, 4000], "cuda": [1000, 4000, 32_000, 128_000]}
_LONGEST_CONTEXT = 260_000


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(arguments)
    if args.fp4_activations and args.layout != "nvfp4":
        parser.error("--fp4-activations needs --layout nvfp4")
    if not args.dry_run and (args.tensor_parallel_size, args.max_batch_size) != (1, 8):
        parser.error("--tensor-parallel-size and --max-batch-size need --dry-run. Time such a server with --url")
    report = Report()
    try:
        for row in _rows(args):
            report.add(row)
            if args.json:  # after every row, so that a run that is cut short leaves what it has
                args.json.write_text(json.dumps(report.rows, indent=2) + "\n")
    except (OSError, MemoryError, StartupError) as error:
        print(f"The benchmark failed: {error}", file=sys.stderr)
        return 1
    return int(any(row.get("failed") for row in report.rows))


def _rows(args: argparse.Namespace) -> Iterator[Row]:
    if args.url:
        return _load_test(args)
    if args.batch:
        return _batch_race(args)
    if args.dry_run:
        return _dry_run(args)
    return _benchmark(args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="easel bench", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    _add_engine_flags(parser)
    batch = parser.add_argument_group("easel batch, beside the same rows over HTTP")
    batch.add_argument("--batch", type=_at_least(1), metavar="ROWS", help="on --model, which defaults to easel-demo")
    _add_load_test_flags(parser)
    return parser


def _add_engine_flags(parser: argparse.ArgumentParser) -> None:
    engine = parser.add_argument_group("the engine, on random weights")
    engine.add_argument("--dry-run", action="store_true", help="count a step's launches and memory; needs no GPU")
    engine.add_argument(
        "--shape", choices=["eighth", "six-layers", "full"], help="default: eighth, or full in a dry run"
    )
    engine.add_argument(
        "--scenarios",
        nargs="+",
        choices=[*_SCENARIOS, "all"],
        default=["step", "prefill"],
        help="http and neighbours need Ray",
    )
    engine.add_argument(
        "--profile",
        action="store_const",
        dest="scenarios",
        const=["profile"],
        help="a step's time by kernel, beside its floor",
    )
    engine.add_argument("--contexts", nargs="+", type=_context, help="default: 1000 4000, and on a GPU 32000 128000")
    engine.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda if there is one")
    engine.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    engine.add_argument("--quantization", choices=SETTING_FORMATS, help="of the experts, as the setting does")
    engine.add_argument(
        "--layout", choices=_LAYOUTS, help="a published checkpoint's; default: bf16, or fp8 in a dry run"
    )
    engine.add_argument("--dense-quantization", choices=["fp8"], help="as the setting does")
    engine.add_argument("--sparse-conditioning", action="store_true", help="as the setting does")
    engine.add_argument("--fp4-activations", action="store_true", help="as the setting does, with --layout nvfp4")
    engine.add_argument("--tensor-parallel-size", type=int, choices=[1, 2, 4, 8], default=1, help="in a dry run")
    engine.add_argument("--max-batch-size", type=_at_least(8), default=8, help="in a dry run")
    engine.add_argument("--tune", action=argparse.BooleanOptionalAction, default=True)
    engine.add_argument("--kernels", choices=["auto", "triton", "torch"], default="auto")
    engine.add_argument("--compile", action=argparse.BooleanOptionalAction, help="default: on a GPU only")
    engine.add_argument("--cuda-graphs", action=argparse.BooleanOptionalAction, default=True)
    engine.add_argument("--steps", type=_at_least(2), default=6, help="in each timed round")
    engine.add_argument("--repeats", type=_at_least(1), default=3, help="rounds")


def _add_load_test_flags(parser: argparse.ArgumentParser) -> None:
    server = parser.add_argument_group("any OpenAI-compatible server")
    server.add_argument("--url")
    server.add_argument("--api-key")
    server.add_argument("--model", help="default: the first that it lists")
    server.add_argument("--clients", type=_at_least(1), default=8)
    server.add_argument("--requests", type=_at_least(1), default=32)
    server.add_argument("--prompt-words", type=_at_least(0), default=200)
    server.add_argument("--max-tokens", type=_at_least(1), default=512)
    server.add_argument("--extra", type=json.loads, default={}, help="JSON to merge into each request")


def _at_least(least: int) -> Any:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def _context(text: str) -> int:
    if not 2 <= int(text) <= _LONGEST_CONTEXT:
        raise argparse.ArgumentTypeError(f"must be from 2 to {_LONGEST_CONTEXT}")
    return int(text)


def _engine_settings(args: argparse.Namespace) -> dict[str, Any]:
    names = (
        "dense_quantization",
        "fp4_activations",
        "sparse_conditioning",
        "kernels",
        "compile",
        "cuda_graphs",
        "tune",
    )
    return {name: getattr(args, name) for name in names}


def _load_test(args: argparse.Namespace) -> Iterator[Row]:
    yield load_test(Traffic(**{name: getattr(args, name) for name in Traffic.__dataclass_fields__}))


def _batch_race(args: argparse.Namespace) -> Iterator[Row]:
    yield race(args.model or "easel-demo", args.batch, args.max_tokens)


def _dry_run(args: argparse.Namespace) -> Iterator[Row]:
    """Follows the kernels that an H100 would run, or for 4-bit weights those of an RTX 4090 or 5090."""
    from serve_app.engine.options import EngineOptions
    from serve_app.tools.dry_run import H100, RTX_4090, RTX_5090
    from serve_app.tools.memory import MemoryCount

    if not find_spec("triton"):
        raise StartupError("--dry-run follows Triton's kernels, so it needs the package: pip install triton")
    if args.kernels == "torch":
        raise StartupError("--dry-run cannot follow --kernels torch, whose launches depend on the tensors' values")
    if args.scenarios == ["profile"]:
        raise StartupError("--dry-run times nothing, so it has no --profile")
    if args.shape == "eighth":
        raise StartupError("--dry-run needs the published widths, which a GPU's products divide: leave out --shape")
    default_layout = "bf16" if args.quantization else "fp8"
    layout = args.layout or default_layout
    sizes = {"tensor_parallel_size": args.tensor_parallel_size, "max_batch_size": args.max_batch_size}
    options = EngineOptions(quantization=args.quantization, **sizes, **_engine_settings(args))
    has_4_bits = layout in ("nvfp4", "int4") or args.quantization == "nvfp4"
    target = RTX_4090 if has_4_bits else H100
    if args.fp4_activations:
        target = RTX_5090
    for rank in range(options.tensor_parallel_size):
        count = MemoryCount(args.shape or "full", layout, options, target, rank)
        label = {"rank": rank} if options.tensor_parallel_size > 1 else {}
        for row in count.run.rows():
            yield label | row
        yield label | count.row()


def _scenarios(asked: list[str]) -> list[str]:
    """Those that were asked for, and can run here."""
    if "all" in asked:
        asked = list(_SCENARIOS)
    if _NEED_RAY & set(asked) and not find_spec("ray"):
        print("Leaving out the scenarios that need Ray.", file=sys.stderr)
        return [name for name in asked if name not in _NEED_RAY]
    return asked


def _benchmark(args: argparse.Namespace) -> Iterator[Row]:
    # Imported here, so that a load test needs no torch.
    import torch
    import transformers

    from serve_app.engine.options import EngineOptions
    from serve_app.tools.hardware import describe
    from serve_app.tools.host import HOST_CONTEXTS, host_rows, look_ahead_rows
    from serve_app.tools.scenarios import Benchmark
    from serve_app.tools.workbench import Setup

    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    device = args.device or default_device
    shape = args.shape or "eighth"
    if device == "cuda" and not torch.cuda.is_available():
        raise StartupError(f"--device cuda: torch {torch.__version__} sees no GPU")
    scenarios = _scenarios(args.scenarios)
    layout = args.layout or "bf16"
    if args.quantization and layout not in ("bf16", args.quantization):
        raise StartupError(f"--layout {layout} is quantised already, so leave out --quantization")
    if "http" in scenarios and layout == "int4":
        raise StartupError("the http scenario quantises while loading, which cannot make int4")
    quantization = args.quantization if layout == "bf16" else layout
    options = EngineOptions(device, args.dtype, quantization, **_engine_settings(args))
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    yield {"scenario": "setup", "shape": shape, "dtype": args.dtype, "on": describe(torch.device(device))} | versions
    yield {"scenario": "settings", "layout": layout, "quantization": args.quantization, **_engine_settings(args)}
    contexts = args.contexts or _CONTEXTS[device]
    if "host" in scenarios:
        yield from host_rows(args.contexts or HOST_CONTEXTS, args.repeats)
        yield from look_ahead_rows()
    if "neighbours" in scenarios:
        yield from neighbour_rows(args.repeats)
    if set(scenarios) - _NEED_NO_WEIGHTS:
        yield from Benchmark(Setup(shape, options, layout, scenarios, contexts, args.steps, args.repeats)).rows()


if __name__ == "__main__":
    sys.exit(main())
