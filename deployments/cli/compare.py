"""`easel compare`: run a batch file under several settings, in this process, and report on each."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from tqdm import tqdm

from serve_app.compare.figures import Figures, figures_of
from serve_app.compare.page import page_of
from serve_app.compare.runs import Run, read_lines, runs_of
from serve_app.compare.table import table_of
from serve_app.compare.variants import Configure, variants_of
from serve_app.offline.batch_input import BatchError


def run_comparison(
    source: Path, tries: Sequence[str], configure: Configure, json_file: Path | None, html_file: Path | None
) -> bool:
    """Returns whether every run answered something. The files are written after each, so that none is lost."""
    lines = read_lines(source)
    _require_writable(source, [file for file in (json_file, html_file) if file])
    variants = variants_of(tries, configure)
    requests = sum(not line.problem for line in lines)
    runs: list[Run] = []
    figures: list[Figures] = []
    try:
        with tqdm(total=(len(variants) + 1) * requests, unit="row", desc="starting", smoothing=0) as bar:

            def begin(name: str) -> Callable[[], object]:
                bar.set_description(name)
                return bar.update

            for run in runs_of(variants, lines, begin):
                runs.append(run)
                figures.append(figures_of(run, runs[0], lines))
                if json_file:
                    _write(json_file, json.dumps({"runs": list(map(asdict, figures))}, indent=2) + "\n")
                if html_file:
                    _write(html_file, page_of(runs, figures, lines))
    finally:
        if runs:
            _print(runs, figures, [line.number for line in lines])
    return all(not each.failure and each.failed_requests != each.rows for each in figures)


def _require_writable(source: Path, files: Sequence[Path]) -> None:
    for count, file in enumerate(files):
        if file.resolve() in map(Path.resolve, [source, *files[:count]]):
            raise BatchError(f"{file} is named twice. Give each result a file of its own")
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise BatchError(f"{file} cannot be written. Name a file in a folder that exists")


def _write(file: Path, text: str) -> None:
    try:
        file.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise BatchError(f"{file} cannot be written: {error.strerror}") from None


def _print(runs: Sequence[Run], figures: Sequence[Figures], line_numbers: Sequence[int]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for run in runs:
        console.print(f"{run.variant.name}: {run.variant.description}", soft_wrap=True)
        if run.failure:
            console.print(f"  It failed: {run.failure}", soft_wrap=True)
        errors = [(number, each.error) for number, each in zip(line_numbers, run.outcomes, strict=False) if each.error]
        for number, error in errors[:1]:
            console.print(f"  The first failure is in line {number}: {error!r}", soft_wrap=True)
    console.print(table_of(figures))
