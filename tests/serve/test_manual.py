"""Every example in the manual is run by a test, or says what it needs that a test does not have."""

import re
import shlex

import pytest

from serve_app.tools.bench import _parser
from tests.support.manual import DOCS, examples

ELSEWHERE = {
    "make doctor": "tests/machine and tests/cluster run the first two commands, and .ci/run runs `make test`",
    "export ": "tests/agents",
    "# For a closed network:\nexport": "tests/agents",
    "from agents": "tests/agents",
    "curl ": "test_serve_run.py",
    "from openai": "test_serve_run.py",
    "from typesafe_sdk": "test_serve_run.py",
    "from serve_app import LLM": "tests/offline",
    "pip wheel": "tests/cluster/test_command.py",
    "pip install --no-index": "tests/cluster/test_command.py",
    "cat > in.jsonl": "tests/cluster/test_batch.py",
    "import ray": "tests/cluster/test_batch.py",
    "ray get-auth-token": "tests/support/cluster.py",
    "easel doctor": "tests/machine/test_doctor.py",
    "easel config": "tests/cluster/test_operating.py",
    "easel scale": "tests/cluster/test_operating.py",
    "# deployments/retrieval.py": "tests/cluster/test_binding.py",
    "__path__": "tests/serve/test_own_folder.py",
    "from ray import serve": "tests/cluster/test_platform.py",
    "easel adapters": "tests/cluster/test_platform.py",
    "# train.py": "tests/offline/test_live_adapters.py",
    "import asyncio": "tests/offline/test_live_adapters.py",
    "easel bench": "below, and tests/tools at a smaller size",
}


def test_no_example_is_left_out():
    marked = re.compile(r"# (Each|This) needs (a GPU|the internet)")
    assert [
        each for each in examples("sh|python") if not each.startswith(tuple(ELSEWHERE)) and not marked.match(each)
    ] == []


def test_the_benchmarks_commands_parse():
    commands = [line for each in examples("sh") for line in each.splitlines() if line.startswith("easel bench")]
    assert all(_parser().parse_args(shlex.split(each, comments=True)[2:]) for each in commands)
    assert len(commands) > 2


@pytest.mark.parametrize("page", [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
