"""Time `easel batch` beside the same rows over HTTP, from each command's start to its last reply."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from serve_app.tools.client import post
from serve_app.tools.local_server import Child, isolated_environment, local_server, running
from serve_app.tools.report import Row

_PATH = "/v1/chat/completions"
_CLIENTS = 16  # two batches, as `easel batch` keeps in its engine


def race(model: str, rows: int, max_tokens: int) -> Row:
    bodies = [_body(number, max_tokens) for number in range(rows)]
    batch_s, driver_mib = _as_a_file(model, bodies)
    http_s, http_start_s = _over_http(model, bodies)
    times = {"batch_s": batch_s, "http_s": http_s, "of_which_http_start_s": http_start_s}
    return {"scenario": "batch", "rows": rows, **times, "speed_up": http_s / batch_s, "command_peak_mib": driver_mib}


def _body(number: int, max_tokens: int) -> dict:
    message = {"role": "user", "content": f"Repeat: row {number} of the file"}
    return {"messages": [message], "max_tokens": max_tokens, "seed": 0}


def _as_a_file(model: str, bodies: list[dict]) -> tuple[float, int]:
    """The seconds until the last reply was written, and the command's peak memory in MiB."""
    with isolated_environment() as environment:
        source = Path(environment["HOME"], "in.jsonl")
        target = Path(environment["HOME"], "out.jsonl")
        lines = (json.dumps({"custom_id": str(at), "url": _PATH, "body": body}) for at, body in enumerate(bodies))
        source.write_text("\n".join(lines), "utf-8")
        command = [sys.executable, "-m", "deployments.cli", "batch", str(source), str(target), "--model", model]
        started = time.perf_counter()
        with running(command, environment) as child:
            peak = _peak_memory_until_it_ends(child)
            if f"{len(bodies):,} succeeded" not in child.log:
                raise OSError(f"easel batch did not answer every row:\n{child.log[-2000:]}")
            shutting_down = time.time() - target.stat().st_mtime
            return time.perf_counter() - started - shutting_down, peak // 2**20


def _peak_memory_until_it_ends(child: Child) -> int:
    process = psutil.Process(child.process.pid)
    peak = 0
    while True:
        peak = max(peak, process.memory_info().rss)
        try:
            child.process.wait(1)
            return peak
        except subprocess.TimeoutExpired:
            pass


def _over_http(model: str, bodies: list[dict]) -> tuple[float, float]:
    """The seconds until the last reply, and how many of them the server took to start."""
    started = time.perf_counter()
    with local_server(model) as (url, _), ThreadPoolExecutor(_CLIENTS) as pool:
        ready = time.perf_counter()
        list(pool.map(lambda body: post(url + _PATH, body).read(), bodies))
        return time.perf_counter() - started, ready - started
