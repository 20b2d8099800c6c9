"""Real coding agents, set up exactly as docs/clients.md says. Run with `make test-agents`."""

import os
import re
import secrets
import socket
import subprocess
from pathlib import Path

import pytest

from tests.agents.scripted_app import TASK
from tests.support import checkpoints
from tests.support.cluster import ROOT, serve_run

NODE_BIN = ROOT / ".agents/node_modules/.bin"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == [], (
        "use make test-agents"
    )
    model = checkpoints.save(checkpoints.random_model(max_position_embeddings=262144), tmp_path_factory.mktemp("model"))
    with serve_run(
        {"PYTHONPATH": str(ROOT)}, import_path="tests.agents.scripted_app:build", model=str(model)
    ) as server:
        server.child.wait_until_healthy(server.url)
        yield server


@pytest.fixture
def documented(server):
    """The code blocks of one section of the manual."""
    page = (ROOT / "docs/clients.md").read_text().replace("http://127.0.0.1:9999", server.url)
    return lambda heading: re.findall(
        r"```\w+\n(.*?)```", page.split(f"## {heading}\n")[1].split("\n## ")[0], re.DOTALL
    )


@pytest.fixture
def copies_a_file(server, tmp_path):
    def run(setup, command, files=None):
        secret = f"password-{secrets.token_hex(4)}"
        work = tmp_path / "work"
        logged = len(server.child.log)
        for name, text in {"work/in.txt": secret, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        variables = {
            "HOME": str(tmp_path),
            "PATH": f"{NODE_BIN}:{os.environ['PATH']}",
            "TASK": TASK.format(folder=work),
        }
        exports = "".join(line for line in setup.splitlines(True) if line.startswith("export "))
        done = subprocess.run(
            ["bash", "-c", exports + command],
            cwd=work,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "All copied." in done.stdout
        assert (work / "out.txt").read_text().strip() == secret.upper()
        assert not re.findall(r"POST .* (?:refused|failed) .*", server.child.log[logged:])

    return run


def test_claude_code(documented, copies_a_file):
    copies_a_file(documented("Claude Code")[0], 'claude -p "$TASK" --permission-mode acceptEdits')


def test_codex(documented, copies_a_file):
    config, setup = documented("Codex")
    copies_a_file(setup, 'codex exec --skip-git-repo-check -s workspace-write "$TASK"', {".codex/config.toml": config})


def test_opencode(documented, copies_a_file):
    config, setup = documented("opencode")
    copies_a_file(setup, 'opencode run --pure "$TASK"', {"work/opencode.json": config})


def test_the_openai_agents_sdk(documented, copies_a_file):
    script = Path(__file__).with_name("agents_sdk_loop.py")
    copies_a_file(documented("OpenAI Agents SDK")[0], f'{ROOT}/.agents/python/bin/python {script} "$TASK"')
