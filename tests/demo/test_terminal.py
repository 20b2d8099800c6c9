import io
import json

from rich.console import Console
from typer.testing import CliRunner

from deployments.cli.main import app
from serve_app.demo import lessons
from serve_app.terminal.chat import Chat
from tests.support.cluster import closed_port
from tests.support.serving import eventually


def test_chat_keeps_the_conversation(demo):
    result = CliRunner().invoke(app, ["chat", "--url", demo.url], input="Hello\n/think\nRepeat: once more\n")
    assert result.exit_code == 0
    assert all(text in result.output for text in (lessons.GREETING, "I will copy it.", "once more", "tokens/s"))
    eventually(lambda: len(demo.contexts) == 2)  # The server notes a request after it has answered.
    first, second = (context.choice_stats[0].prompt_tokens for context in demo.contexts)
    assert second > first + demo.contexts[0].choice_stats[0].completion_tokens


def test_chat_draws_the_canvas_on_a_terminal(demo, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    screen = io.StringIO()
    assert (
        Chat(demo.url, None, False, None, Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"})).run()
        == 0
    )
    assert "block 1, step 1" in screen.getvalue()


def test_chat_switches_decoding_and_shows_the_kept_drafts(demo, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/causal\n{lessons.PROFILE_PROMPT}\n"))
    screen = io.StringIO()
    Chat(demo.url, None, False, None, Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"})).run()
    assert all(text in screen.getvalue() for text in ("drafted and kept", "drafted tokens kept"))
    CliRunner().invoke(app, ["chat", "--url", demo.url, "--decoding", "causal"], input="Hello\n/diffusion\nHello\n")
    eventually(lambda: len(demo.contexts) == 3)
    assert [bool(each.choice_stats[0].block_steps) for each in demo.contexts] == [False, False, True]


def test_chat_says_when_there_is_no_server():
    with closed_port() as port:
        result = CliRunner().invoke(app, ["chat", "--url", f"http://127.0.0.1:{port}"], input="Hello\n")
    assert result.exit_code == 1
    assert "Is `easel serve` running?" in result.output


def test_bench_load_tests_a_url(demo, tmp_path):
    flags = [
        "--url",
        demo.url,
        "--requests=4",
        "--prompt-words=3",
        "--max-tokens=16",
        f"--json={tmp_path / 'out.json'}",
    ]
    result = CliRunner().invoke(app, ["bench", *flags])
    (row,) = json.loads((tmp_path / "out.json").read_text())
    assert result.exit_code == 0
    assert row["model"] == "easel-demo"
    assert row["failed"] == 0
    assert row["tokens_per_s"] > 0
    assert CliRunner().invoke(app, ["bench", *flags, '--extra={"n": 99}']).exit_code == 1
