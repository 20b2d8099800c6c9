"""`easel batch`, and `LLM` in a pipeline of one's own, on a cluster with two logical GPUs."""

import json
import shlex
import sys

from serve_app.tools.local_server import running
from tests.support.cluster import program
from tests.support.manual import blocks
from tests.support.ranks import followers_under
from tests.support.serving import eventually

WORDS = ["red", "green", "blue", "tide", "lamp"]
ROWS = 300


def request(number):
    text = f"Repeat: {WORDS[number % 5]}"
    messages = {"messages": [{"role": "user", "content": text}]}
    url, body = [
        ("/v1/chat/completions", messages | {"stream": True}),
        ("/v1/completions", {"prompt": f"<|turn>user\n{text}<turn|>\n<|turn>model\n"}),
        ("/v1/responses", {"input": text}),
        ("/v1/messages", messages),
    ][number % 4]
    return json.dumps({"custom_id": str(number), "url": url, "body": body | {"max_tokens": 16, "temperature": 0}})


def text_in(body):
    match body:
        case {"choices": [{"message": {"content": text}} | {"text": text}]}:
            return text
        case {"output": [{"content": [{"text": text}]}]} | {"content": [{"text": text}]}:
            return text


def test_a_run_that_is_killed_goes_on_from_its_finished_rows(cluster):
    cluster.deploy_all([])
    eventually(lambda: not cluster.application())
    *make_file, command = blocks("offline.md", "A file of requests", "sh")[0].splitlines()
    cluster.run("\n".join(make_file))
    source = cluster.home / "in.jsonl"
    target = cluster.home / "out.jsonl"
    bad = ["{oops", json.dumps({"custom_id": "hot", "url": "/v1/responses", "body": {"input": "Hi", "temperature": 9}})]
    lines = [*source.read_text().splitlines(), *bad, *map(request, range(ROWS))]
    source.write_bytes("\r\n".join(lines).encode("utf-8-sig"))

    with running([program("easel"), *shlex.split(command)[1:]], cluster.environment, cluster.home) as child:
        eventually(lambda: (target.exists() and target.read_text().count("\n") > 20) or child.process.poll(), 240)
        assert len(cluster.worker.descendants("BatchEngine")) == 2, child.log
        child.process.kill()
    eventually(lambda: not cluster.worker.descendants("BatchEngine"))
    finished = [line for line in target.read_text().splitlines() if line.endswith('"error": null}')]
    assert 0 < len(finished) < ROWS

    summary = cluster.run(f"{command} --set max_replicas=1")
    assert f"{ROWS + 2 - len(finished)} succeeded, 2 failed and {len(finished)} were done before" in summary
    assert target.read_text().splitlines()[: len(finished)] == finished
    rows = list(map(json.loads, target.read_text().splitlines()))
    assert sorted(row["error"]["line"] for row in rows if row["error"]) == [3, 4]
    texts = {row["custom_id"]: text_in(row["response"]["body"]) for row in rows if not row["error"]}
    assert len(rows) == len(lines)
    assert len(texts) == ROWS + 2
    assert [texts[str(number)] for number in range(ROWS)] == WORDS * (ROWS // 5)


def test_a_run_stops_when_its_engine_dies(cluster):
    cluster.deploy_all([])
    eventually(lambda: not cluster.application())
    target = cluster.home / "results.jsonl"
    request = {"url": "/v1/responses", "body": {"input": "Hello"}}
    lines = (json.dumps(request | {"custom_id": number}) for number in range(1000))
    (cluster.home / "requests.jsonl").write_text("\n".join(lines))
    command = [program("easel"), "batch", "requests.jsonl", target.name, "--model=easel-demo", "--set=max_replicas=1"]
    with running(command, cluster.environment, cluster.home) as child:
        eventually(lambda: (target.exists() and target.stat().st_size) or child.process.poll() is not None, 180)
        assert child.process.poll() is None, child.log
        (engine,) = cluster.worker.descendants("BatchEngine")
        engine.kill()
        assert child.process.wait(120) == 1
        assert "The batch cannot go on: an engine's process died" in child.log
        assert "will be removed" not in child.log
    assert '"status_code": 200' in target.read_text()


def test_the_manuals_pipeline(cluster):
    (cluster.home / "pipeline.py").write_text(blocks("offline.md", "In your own Ray Data pipeline", "python")[0])
    assert "'answer': 'blue'" in cluster.run(f"{sys.executable} pipeline.py")


def test_an_engine_with_two_ranks_takes_both_cards(cluster):
    (cluster.home / "few.jsonl").write_text("\n".join(map(request, range(5))))
    cluster.run("easel batch few.jsonl few-out.jsonl --model easel-demo --set tensor_parallel_size=2")
    rows = map(json.loads, (cluster.home / "few-out.jsonl").read_text().splitlines())
    assert {row["custom_id"]: text_in(row["response"]["body"]) for row in rows} == dict(
        zip("01234", WORDS, strict=True)
    )
    eventually(lambda: not followers_under(cluster.worker.process.pid))
