import json

import pytest
from typer.testing import CliRunner

from deployments.cli.batch import engine_settings
from deployments.cli.main import app
from serve_app.offline.batch_input import BatchError, Line, read_requests
from serve_app.offline.batch_output import answered_row, keep_finished, refused_row
from serve_app.settings.schema import Settings

GOOD = {"custom_id": "é", "method": "POST", "url": "/v1/responses", "body": {"input": "Café\u2028"}}


def row(custom_id, status=200):
    body = {"error": {"type": "api_error", "message": "No."}} if status != 200 else {}
    return json.dumps(answered_row(Line(7, custom_id), status, "r", body))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    lines = [GOOD, GOOD | {"custom_id": 2, "method": "post", "url": "/V1/Responses/"}]
    text = "\r\n \r\n".join(json.dumps(each, ensure_ascii=False) for each in lines)
    (tmp_path / "in").write_bytes(text.encode(encoding))
    expected = [Line(number, name, "/v1/responses", GOOD["body"]) for number, name in ((1, "é"), (3, 2))]
    assert list(read_requests(tmp_path / "in")) == expected


@pytest.mark.parametrize("url", ["/chat/completions", "/completions", "/responses"])
def test_azures_urls(tmp_path, url):
    (tmp_path / "in").write_text(json.dumps(GOOD | {"url": url}))
    assert [line.url for line in read_requests(tmp_path / "in")] == [f"/v1{url}"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"custom_id": "a",', "not valid JSON"),
        (b"[" * 100_000, "too deep"),
        (b'{"custom_id": "caf\xe9"}', "not UTF-8"),
        (b"[]", "JSON object"),
        ({"custom_id": None}, "custom_id"),
        ({"custom_id": "é"}, "line 1 has the same custom_id"),
        ({"method": "GET"}, "POST"),
        ({"url": "/v1/embeddings"}, "/v1/chat/completions"),
        ({"body": "Hi"}, "body"),
    ],
    ids=range(9),
)
def test_a_bad_line_gets_its_number_and_the_rest_go_on(tmp_path, line, cause):
    bad = line if isinstance(line, bytes) else json.dumps(GOOD | {"custom_id": "b"} | line).encode()
    (tmp_path / "in").write_bytes(
        b"\n".join([json.dumps(GOOD).encode(), bad, json.dumps(GOOD | {"custom_id": "c"}).encode()])
    )
    first, second, third = read_requests(tmp_path / "in")
    error = refused_row(second)["error"]
    assert first.problem is None
    assert third.problem is None
    assert error["line"] == 2
    assert cause in error["message"]


@pytest.mark.parametrize("torn", ["", '{"i', row("z")[:-9], "\0" * 9])
def test_only_what_succeeded_is_kept(tmp_path, torn):
    kept = [row("a"), row(3)]
    target = tmp_path / "out"
    target.write_text(
        "\n".join([kept[0], row("b", 500), json.dumps(refused_row(Line(1, problem="no"))), kept[1], torn])
    )
    assert keep_finished(target) == {"a": None, 3: None}
    assert target.read_text() == "\n".join([*kept, ""])
    assert list(tmp_path.iterdir()) == [target]


def test_a_file_that_is_not_a_batchs_result_is_left_alone(tmp_path):
    for text in (json.dumps(GOOD), "My notes", '{"error": "disk full"}'):
        (tmp_path / "out").write_text(text)
        with pytest.raises(BatchError, match="line 1 is not a batch's result"):
            keep_finished(tmp_path / "out")
        assert (tmp_path / "out").read_text() == text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent out", "absent cannot be read"),
        ("in in", "is the input"),
        (". out", "not a plain file"),
        ("in no/out", "cannot be written"),
        ("in out --model=./no", "not a folder"),
    ],
)
def test_a_mistake_is_one_line_before_ray_starts(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.init", None)
    (tmp_path / "in").write_text(json.dumps(GOOD))
    result = CliRunner().invoke(
        app,
        ["batch", "--model=easel-demo", *arguments.split()],
        env={"PYTHONWARNINGS": None, "RAY_ENABLE_AUTO_CONNECT": None, "RAY_USAGE_STATS_ENABLED": None},
    )
    assert result.exit_code == 1
    assert cause in result.output
    assert len(result.output.splitlines()) == 1


@pytest.mark.parametrize(
    ("given", "gpus", "bound"),
    [({}, 0, 0.5), ({}, 1, None), ({"kv_cache_gb": 8}, 0, None), ({"prefix_cache_gb": 0}, 0, 0)],
)
def test_finished_rows_do_not_fill_a_hosts_memory_unless_the_user_sizes_the_cache(given, gpus, bound):
    assert engine_settings(Settings(**given), 1, gpus).prefix_cache_gb == bound
