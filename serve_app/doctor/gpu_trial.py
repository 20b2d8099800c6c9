"""Run a trial from tools/ in a child process, so that a fault or a hang is a finding like any other."""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict

from serve_app.engine.options import EngineOptions
from serve_app.machine.checks import Check
from serve_app.settings.schema import Settings

TRIAL_CHECKS = ("kernels", "graphs", "step")
_LONGEST_QUOTE = 300  # characters, of the last line that a dying process printed


def trial_command(settings: Settings, expert_format: str) -> list[str]:
    layout = "bf16" if expert_format == "plain" else expert_format
    options = json.dumps(asdict(EngineOptions.of(settings, "cuda")))
    return [sys.executable, "-m", "serve_app.tools.trial", layout, options]


def rank_trial_command(settings: Settings, device: str) -> list[str]:
    """It is imported by name, so that the other ranks can find the function that they are sent."""
    options = json.dumps(asdict(EngineOptions.of(settings, device)))
    return [sys.executable, "-c", "import sys; from serve_app.tools.rank_trial import main; main(sys.argv[1])", options]


def run_trial(command: Sequence[str], time_limit_s: float, names: Sequence[str] = TRIAL_CHECKS) -> list[Check]:
    status, printed = _run(command, time_limit_s)
    lines = [json.loads(line) for line in printed if line.startswith('{"') and line.endswith("}")]
    checks = [Check(**line) for line in lines if "name" in line]
    if len(checks) == len(names):
        return checks
    stage = next((line["stage"] for line in reversed(lines) if "stage" in line), "importing torch")
    if lines and "error" in lines[-1]:
        cause = f"{stage} failed: {lines[-1]['error']}"
    elif status is None:
        slow = f"If the machine is only slow, run `easel doctor --time-limit {2 * time_limit_s:g}`"
        cause = f"{stage} had not ended after {time_limit_s:g} s. {slow}. Otherwise see `sudo dmesg | grep Xid`"
    else:
        ending = _how_it_ended(status, printed)
        cause = f"the process died during {stage} ({ending}). See `sudo dmesg | grep Xid`, and report this"
    failed, *rest = names[len(checks) :]
    not_run = f"not run, since the check of the {failed} failed. Mend that, and run `easel doctor` again"
    return [*checks, Check(failed, False, cause), *(Check(name, False, not_run) for name in rest)]


def _how_it_ended(status: int, printed: list[str]) -> str | None:
    if status < 0:
        return signal.strsignal(-status)
    last_line = "".join(printed[-1:])
    return last_line[:_LONGEST_QUOTE]


def _run(command: Sequence[str], time_limit_s: float) -> tuple[int | None, list[str]]:
    """The exit status, which is None after a hang, and the lines that it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            status = child.wait(time_limit_s)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            child.kill()  # It is not waited for, since a process that is stuck in a driver may never end.
        output.seek(0)
        return status, output.read().splitlines()
