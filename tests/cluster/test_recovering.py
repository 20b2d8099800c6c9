"""Faults that must leave no lasting outage and no wrong answer. The tests follow one server's life, in order."""

import json
import shutil
import socket
from types import SimpleNamespace

import pytest

from serve_app.checkpoints.checkpoint import Checkpoint
from tests.support import adapters
from tests.support.cluster import is_gone
from tests.support.serving import eventually

KEY = {"x-api-key": "sk-the-second-key-of-ann"}
ASK = {"messages": [{"role": "user", "content": "Hi"}], "model": "pirate", "max_tokens": 8}
ASK |= {"decoding": "causal", "temperature": 0, "logprobs": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def files(cluster, tiny_folder, tmp_path_factory):
    """Of a server that is asleep, and has never been awake."""
    folder = tmp_path_factory.mktemp("recovering")
    files = SimpleNamespace(model=folder / "model", pirate=adapters.write(folder / "pirate"), keys=folder / "keys")
    shutil.copytree(tiny_folder, files.model)
    files.keys.write_text("ann: sk-the-first-key-of-ann\n")
    cluster.deploy_all([])
    eventually(lambda: not cluster.application())
    cluster.deploy(
        model=str(files.model),
        adapters={"pirate": str(files.pirate)},
        api_keys_file=str(files.keys),
        min_replicas=0,
        max_replicas=1,
        max_ingress_replicas=1,
        upscale_delay_s=1,
    )
    files.keys.write_text(f"ann: {KEY['x-api-key']}\n")
    eventually(lambda: cluster.http.get("/v1/models", headers=KEY).is_success)
    return files


def scores(cluster, **fields):
    reply = cluster.post("/chat", ASK | fields, headers=KEY, timeout=300).raise_for_status().json()
    return [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]


def replace_replica(cluster, deployment):
    process = cluster.process_of(cluster.replicas(deployment)[0])
    process.kill()
    eventually(
        lambda: is_gone(process) and any(each["pid"] != process.pid for each in cluster.replicas(deployment)), 120
    )


def test_a_first_wake_that_fails_is_tried_again(cluster, files):
    weights = Checkpoint(str(files.model)).tensor_files().popitem()[1]
    away = weights.rename(files.model.with_name("away"))
    try:
        refusal = cluster.post("/chat", ASK, headers=KEY, timeout=300)
    finally:
        away.rename(weights)
    assert refusal.status_code == 503
    assert "could not be started" in refusal.text
    eventually(lambda: cluster.http.get("/health").json() == {"status": "idle"})
    assert scores(cluster)


def test_an_overwritten_adapter_changes_no_answer(cluster, files):
    before = scores(cluster)
    assert before != scores(cluster, model="gemma")
    adapters.write(files.pirate, adapters.factors(seed=1))
    replace_replica(cluster, "Model")
    assert scores(cluster) == pytest.approx(before, abs=1e-4)


def test_an_ingress_that_starts_while_the_keys_file_is_cut_off_has_the_last_good_keys(cluster, files):
    files.keys.write_text("ann: sk-")
    replace_replica(cluster, "Ingress")
    eventually(lambda: cluster.http.get("/v1/models", headers=KEY).is_success)
    for key in ("", "sk-", "sk-the-first-key-of-ann"):
        assert cluster.http.get("/v1/models", headers={"x-api-key": key}).status_code == 401


def test_clients_that_stop_their_replies_leave_no_error_in_the_log(cluster, files):
    body = json.dumps(ASK | {"stream": True, "max_tokens": 999}).encode()
    head = f"POST /chat HTTP/1.1\r\nHost: easel\r\nx-api-key: {KEY['x-api-key']}\r\nContent-Length: {len(body)}\r\n\r\n"
    for _ in range(100):
        with socket.create_connection(("127.0.0.1", cluster.port), timeout=60) as connection:
            connection.sendall(head.encode() + body)
            assert connection.recv(99).startswith(b"HTTP/1.1 200")
    pid = cluster.replicas("Ingress")[0]["pid"]
    (log,) = cluster.home.glob(f"ray/session_latest/logs/worker-*-{pid}.err")
    eventually(lambda: log.read_text().count(" POST /chat 200 ") == 100)
    assert [text in log.read_text() for text in (" 200 failed ", "never retrieved")] == [False, False]


def test_easel_serve_leaves_alone_a_server_whose_last_deploy_failed(cluster, files):
    cluster.deploy(wait=False, max_replica=2)
    assert eventually(lambda: cluster.application()["status"] == "DEPLOY_FAILED")
    assert "already serves Easel" in cluster.run("timeout 60 easel serve easel-demo", status=1)
    assert cluster.http.get("/v1/models").status_code == 401
    assert bool(scores(cluster))
