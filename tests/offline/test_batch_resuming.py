"""What a second run of `easel batch` keeps. The engines are a stand-in that answers with the request itself."""

import json
import shutil
import stat
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from deployments.cli.main import app
from serve_app.offline import batch_output
from serve_app.offline.batch_input import BatchError
from serve_app.offline.batch_output import answered_row
from tests.support import adapters
from tests.support.cases import FOLDER
from tests.support.traffic import copy_of_demo

SCHEMA = {"type": "object", "properties": {"a": {}, "b": {}}}


def line(custom_id, url="/v1/responses", **body):
    return {"custom_id": custom_id, "url": url, "body": {"input": "Hi"} | body}


@pytest.fixture
def batch(tmp_path, monkeypatch):
    def answers(lines, *arguments):
        if batch.cannot_start:
            raise BatchError("no GPU is free")
        for each in lines:
            batch.asked.append(each.custom_id)
            status = 400 if each.body.get("temperature") == 9 else 200
            body = {"echo": each.body, "usage": {"output_tokens": 1}, "error": {"type": "bad", "message": "No."}}
            yield [answered_row(each, status, "r", body)]

    def run(lines=None, *flags, model="easel-demo"):
        """Returns the custom_ids that went to the model."""
        if lines is not None:
            batch.source.write_text("\n".join(map(json.dumps, lines)))
        batch.asked = []
        unset = dict.fromkeys(("PYTHONWARNINGS", "RAY_ENABLE_AUTO_CONNECT", "RAY_USAGE_STATS_ENABLED"))
        command = ["batch", str(batch.source), str(batch.target), f"--model={model}", *flags]
        batch.result = CliRunner().invoke(app, command, env=unset, catch_exceptions=False)
        return batch.asked

    monkeypatch.setattr("deployments.cli.batch._answers", answers)
    batch = SimpleNamespace(source=tmp_path / "in", target=tmp_path / "out", run=run, cannot_start=False)
    batch.rows = lambda: list(map(json.loads, batch.target.read_text().splitlines()))
    return batch


def test_a_changed_request_gets_a_new_answer_in_place_of_the_old(batch):
    swapped = SCHEMA | {"properties": {"b": {}, "a": {}}}
    batch.run([line("same", x=1, y={"p": 1, "q": 2}), line("text"), line("url"), line("order", s=SCHEMA), line("gone")])
    again = [line("same", y={"q": 2, "p": 1}, x=1), line("text", input="Bye"), line("url", "/v1/messages")]
    assert batch.run([*again, line("order", s=swapped)]) == ["text", "url", "order"]
    assert "3 earlier answers were replaced" in batch.result.output
    answers = [(row["custom_id"], row["response"]["body"]["echo"]["input"]) for row in batch.rows()]
    assert answers == [("same", "Hi"), ("gone", "Hi"), ("text", "Bye"), ("url", "Hi"), ("order", "Hi")]
    assert batch.run() == []


def test_a_line_that_has_gone_bad_loses_its_answer_and_a_duplicate_does_not_cost_the_first_its(batch):
    batch.run([line("a"), line("b")])
    assert batch.run([line("a"), line("a"), line("b", "/v1/embeddings")]) == []
    assert [(row["custom_id"], bool(row["error"])) for row in batch.rows()] == [("a", False), ("a", True), ("b", True)]


def test_another_model_answers_again_and_the_same_one_elsewhere_does_not(batch, tmp_path):
    batch.run([line("a")])
    assert batch.run(None, "--set=max_batch_size=2", model=copy_of_demo(tmp_path / "moved")) == []
    trained = copy_of_demo(tmp_path / "trained", lambda tensors: [each.mul_(2) for each in tensors.values()])
    assert batch.run(model=trained) == ["a"]
    assert batch.run(None, "--quantization=fp8", model=trained) == ["a"]
    assert len(batch.rows()) == 1


def test_an_adapter_concerns_only_the_rows_that_name_it(batch, tiny_folder, tmp_path):
    flag = f"--set=adapters=Pirate={adapters.write(tmp_path / 'pirate')}"
    batch.run(
        [line("base"), line("own", model="pirate"), line("causal", model="PIRATE:causal")], flag, model=tiny_folder
    )
    adapters.write(tmp_path / "pirate", adapters.factors(seed=1))
    assert batch.run(None, flag, model=tiny_folder) == ["own", "causal"]


def test_a_run_that_cannot_start_loses_no_answer(batch):
    batch.run([line("a")])
    before = batch.rows()
    batch.cannot_start = True
    batch.run(None, "--quantization=fp8")
    assert batch.result.exit_code == 1
    assert batch.rows() == before


@pytest.mark.parametrize("sample", ["batch-v1.jsonl", "batch-v2.jsonl"])
def test_each_released_format_resumes(batch, sample, monkeypatch):
    # The demo has been retrained since it wrote the samples, and the digests of format 2 depend on its weights then.
    weights_then = "58f72f2ef9f74b900b4ce58103067a381da1317067e439d10d6d0a6338a11bec"
    monkeypatch.setattr("deployments.cli.batch.weights_digest", lambda checkpoint: weights_then)
    shutil.copy(FOLDER / "batch-input.jsonl", batch.source)
    shutil.copy(FOLDER / sample, batch.target)
    finished = [text for text in batch.target.read_text().splitlines() if text.endswith('"error": null}')]
    assert batch.run() == ["hot"]
    assert len(finished) == 2
    assert batch.target.read_text().splitlines()[:2] == finished


def test_a_newer_format_is_left_alone(batch):
    batch.run([line("a")])
    batch.target.write_text(newer := batch.target.read_text().replace('"format": 2', '"format": 3'))
    assert batch.run() == []
    assert "a newer release" in batch.result.output
    assert batch.target.read_text() == newer


@pytest.mark.parametrize(
    ("lines", "status"),
    [([], 0), ([line("a"), line("b", temperature=9)], 0), ([line("b", temperature=9), {}], 1), ([{}], 1)],
)
def test_the_command_fails_if_every_row_does(batch, lines, status):
    for _ in range(2):
        batch.run(lines)
        assert batch.result.exit_code == status


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_resumed_file_keeps_its_permissions_and_its_copy_is_never_more_open(batch, monkeypatch, mode):
    batch.run([line("a"), line("b")])
    batch.target.chmod(mode)
    while_written = []
    monkeypatch.setattr(batch_output.os, "fsync", lambda file: while_written.append(batch_output.os.fstat(file)))
    assert batch.run([line("a"), line("b", input="Bye")]) == ["b"]
    assert stat.S_IMODE(batch.target.stat().st_mode) == mode
    assert {stat.S_IMODE(each.st_mode) for each in while_written} == {0o600}
