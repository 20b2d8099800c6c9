"""Time the engine beside transformers on the same random weights, or load-test a server with --url."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from serve_app.tools.load_test import Traffic, load_test
from serve_app.tools.report import tables

_SCENARIOS = ("step", "clients", "prefix", "long", "memory", "http")


def main(arguments: list[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        rows = [_load_test(args)] if args.url else _benchmark(args)
    except OSError as error:
        print(f"The benchmark failed: {error}", file=sys.stderr)
        return 1
    print(tables(rows))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=2) + "\n")
    return int(any(row.get("failed") for row in rows))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="easel bench", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    engine = parser.add_argument_group("the engine, on random weights")
    engine.add_argument("--shape", choices=["eighth", "full"], default="eighth")
    engine.add_argument("--scenarios", nargs="+", choices=[*_SCENARIOS, "all"], default=["step"], help="http needs Ray")
    engine.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda if there is one")
    engine.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    engine.add_argument("--quantization", choices=["fp8"])
    engine.add_argument("--compile", action=argparse.BooleanOptionalAction, help="default: on a GPU only")
    engine.add_argument("--cuda-graphs", action=argparse.BooleanOptionalAction, default=True)
    engine.add_argument("--steps", type=_at_least(2), default=6, help="in each timed run")
    engine.add_argument("--repeats", type=_at_least(1), default=3)
    server = parser.add_argument_group("any OpenAI-compatible server")
    server.add_argument("--url")
    server.add_argument("--api-key")
    server.add_argument("--model", help="default: the first that it lists")
    server.add_argument("--clients", type=_at_least(1), default=8)
    server.add_argument("--requests", type=_at_least(1), default=32)
    server.add_argument("--prompt-words", type=_at_least(0), default=200)
    server.add_argument("--max-tokens", type=_at_least(1), default=512)
    server.add_argument("--extra", type=json.loads, default={}, help="JSON to merge into each request")
    return parser


def _at_least(least: int) -> Any:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def _load_test(args: argparse.Namespace) -> dict[str, Any]:
    return load_test(Traffic(**{name: getattr(args, name) for name in Traffic.__dataclass_fields__}))


def _benchmark(args: argparse.Namespace) -> list[dict[str, Any]]:
    # Imported here, so that a load test needs no torch.
    import torch
    import transformers

    from serve_app.engine.options import EngineOptions
    from serve_app.tools.hardware import describe
    from serve_app.tools.scenarios import Benchmark, Setup

    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    options = EngineOptions(device, args.dtype, args.quantization, compile=args.compile, cuda_graphs=args.cuda_graphs)
    scenarios = list(_SCENARIOS) if "all" in args.scenarios else args.scenarios
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    rows = [
        {"scenario": "setup", "shape": args.shape, "dtype": args.dtype, "on": describe(torch.device(device))} | versions
    ]
    print("Timing transformers first.", file=sys.stderr)
    for row in Benchmark(Setup(args.shape, options, scenarios, args.steps, args.repeats)).rows():
        print(f"Measured: {row['scenario']}", file=sys.stderr)
        rows.append(row)
    return rows


if __name__ == "__main__":
    sys.exit(main())
