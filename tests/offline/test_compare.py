"""`easel compare`, on the demo."""

import json
import shlex
import weakref
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from deployments.cli.main import app
from serve_app.api.in_process import Answer
from serve_app.compare import runs
from serve_app.compare.figures import wilson_interval, words_in_common
from serve_app.compare.outcomes import Outcome
from serve_app.compare.variants import parse_try
from tests.support.demo import CHAT_TOOLS, WEATHER
from tests.support.manual import blocks

MARKUP = "</pre><script>alert(1)</script>"


def row(name, content, url="/v1/chat/completions", expected=None, **fields):
    body = {"input" if "responses" in url else "messages": [{"role": "user", "content": content}], **fields}
    return json.dumps({"custom_id": name, "url": url, "body": body, "expected": expected})


ROWS = [
    row("right", "Repeat: tide", expected="tide"),
    row(MARKUP, "Repeat: lamp", "/v1/responses", expected=MARKUP),
    row("call", "What is the weather in Oslo?", expected='get_weather({"city": "Oslo"})', tools=CHAT_TOOLS),
    row("cut", "How do you write?", "/v1/messages", max_tokens=5),
    row("free", "Paint me a picture"),
    row("refused", "Hello", temperature=9, expected="Hello"),
    "not JSON",
]


def compare(folder, *arguments, rows=ROWS):
    (folder / "in.jsonl").write_text("\r\n".join(rows), encoding="utf-8-sig")
    command = ["compare", str(folder / "in.jsonl"), "--model=easel-demo", "--set=kv_cache_gb=0.1", *arguments]
    return CliRunner().invoke(app, command, catch_exceptions=False)


@pytest.fixture(scope="module")
def compared(tmp_path_factory, tiny_folder):
    """The result, its runs, its page, and how many earlier models were in memory as each was loaded."""
    folder = tmp_path_factory.mktemp("compare")
    embeddings = []
    still_held = []

    class Watched(runs.LocalApp):
        def __init__(self, *arguments, **options):
            still_held.append(sum(each() is not None for each in embeddings))
            super().__init__(*arguments, **options)
            embeddings.append(weakref.ref(self._engine.core.model.weights.embedding))

    tries = ["decoding=causal", "kv_cache_gb=1e-9", f"model={tiny_folder},default_max_completion_tokens=8"]
    tries.append("prefill_chunk=64")
    files = [f"--json={folder}/out.json", f"--html={folder}/out.html"]
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(runs, "LocalApp", Watched)
        result = compare(folder, *files, *(f"--try={each}" for each in tries))
    found = json.loads((folder / "out.json").read_text())["runs"]
    return result, found, (folder / "out.html").read_text(), still_held


def test_the_baseline_comes_first_and_then_each_try(compared, tiny_folder):
    _, found, _, _ = compared
    assert [run["settings"] for run in found] == [
        {},
        {"decoding": "causal"},
        {"kv_cache_gb": 1e-9},
        {"model": str(tiny_folder), "default_max_completion_tokens": 8},
        {"prefill_chunk": 64},
    ]


def test_the_figures_of_a_run(compared):
    _, (baseline, causal, *_), _, _ = compared
    assert baseline["accuracy"] == 0.5
    assert baseline["accuracy_interval"] == pytest.approx([0.15, 0.85], abs=0.001)
    assert [baseline[name] for name in ("rows", "cut", "empty", "failed_requests", "repairs")] == [7, 1, 0, 2, 0]
    assert baseline["tokens_per_s"] == baseline["tokens"] / baseline["seconds"]
    assert 0 < baseline["first_block_ms"] < 1000 * baseline["seconds"]
    assert baseline["steps_per_block"] >= 2
    assert causal["steps_per_block"] is None


def test_only_a_change_that_matters_lowers_the_agreement(compared):
    _, (baseline, _, _, other_model, harmless), _, _ = compared
    assert harmless["agreement"] == 1
    assert baseline["seed_agreement"] == 4 / 5  # Only the painting depends on the seed.
    assert baseline["seed_agreement"] < baseline["seed_similarity"] < 1
    assert other_model["agreement"] == 0
    assert other_model["accuracy"] == 0


def test_a_try_that_cannot_start_is_reported_and_costs_no_other(compared):
    result, found, _, _ = compared
    assert [bool(run["failure"]) for run in found] == [False, False, True, False, False]
    assert "It failed: no memory is left" in result.stdout
    assert result.exit_code == 1


def test_one_model_is_in_memory_at_a_time(compared):
    assert compared[3] == [0] * 5


def test_it_prints_a_table_and_a_progress_bar(compared):
    result, *_ = compared
    (accuracy,) = (line.split() for line in result.stdout.splitlines() if "Accuracy" in line)
    assert accuracy == ["Accuracy", "50.0%", "50.0%", "-", "0.0%", "50.0%"]
    assert "The first failure is in line 6" in result.stdout
    assert "another seed" in result.stderr


def test_the_page_has_a_point_for_each_run_and_shows_users_text_as_text(compared):
    tags = []
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(compared[2])
    assert tags.count("circle") == 4
    assert "script" not in tags
    assert MARKUP in texts
    assert texts.count("lamp") == 3
    assert "refused" not in texts  # It fails alike in every run.


def test_the_manuals_example(tmp_path, monkeypatch):
    (example,) = blocks("comparing.md", "Run it", "sh")
    _, *rows, _, command = example.replace("\\\n", "").strip().splitlines()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    assert CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False).exit_code == 0
    assert [run["accuracy"] for run in json.loads((tmp_path / "runs.json").read_text())["runs"]] == [1, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "rows", "words"),
    [
        (["--try=decoding"], ROWS, "in try 1, --try takes KEY=VALUE"),
        (["--try=decoding=causal", "--try=tune=no,max_batchsize=3"], ROWS, "in try 2, max_batchsize"),
        (["--try=decoding=casual"], ROWS, "'diffusion' or 'causal'"),
        (["--try=tune=no,tune=yes"], ROWS, "tune is set twice"),
        (["--try=fp4_activations=true"], ROWS, "in try 1, fp4_activations needs a checkpoint in NVFP4"),
        (["--try=model="], ROWS, "model is empty"),
        (["--json=/no/such/folder/out.json"], ROWS, "cannot be written"),
        (["--html={folder}/in.jsonl"], ROWS, "is named twice"),
        ([], [], "has no requests"),
        ([], ["{}"], "In line 1, it must be a JSON object"),
        ([], [row("a", "Hello", expected=["x"])], "in line 1, expected must be some text"),
    ],
)
def test_a_mistake_is_named_before_any_model_is_loaded(tmp_path, monkeypatch, arguments, rows, words):
    monkeypatch.setattr(runs, "LocalApp", None)
    result = compare(tmp_path, *(each.format(folder=tmp_path) for each in arguments), rows=rows)
    assert result.exit_code == 1
    assert words in result.stderr


def test_a_value_may_hold_commas():
    text = " Draft-Sources = context,canvas, adapters=a=./x,b=./y,quantization="
    assert parse_try(text) == {"draft_sources": "context,canvas", "adapters": "a=./x,b=./y", "quantization": ""}


def test_frequent_words_count_towards_the_similarity():
    code = "x = x + 1 ; " * 80
    assert words_in_common(code, "let " + code) > 0.99


def test_the_interval_is_wilsons():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson_interval(0, 20) == (0, pytest.approx(0.1611, abs=1e-4))
    assert wilson_interval(3, 3)[1] == 1


@pytest.mark.parametrize(
    "body",
    [
        {
            "content": [
                {"type": "thinking"},
                {"type": "text", "text": "So"},
                {"type": "tool_use", "name": "f", "input": {}},
            ]
        },
        {
            "output": [
                {"type": "reasoning"},
                {"type": "message", "content": [{"text": "So"}]},
                {"type": "function_call", "name": "f", "arguments": "{}", "call_id": "1"},
            ]
        },
    ],
)
def test_every_protocols_reply_is_its_text_and_its_calls(body):
    assert Outcome.of({}, Answer(200, "id", body, None, 0, [])).reply == "So\nf({})"


def test_a_call_that_was_demanded_and_not_written_has_failed():
    answer = Answer(422, "id", {"error": {"message": "No."}}, "incomplete_output", 0, [])
    assert Outcome.of({"tools": [WEATHER]}, answer).has_missed_its_call
    assert not Outcome.of({}, answer).has_missed_its_call
