"""docs/composing.md on one server with two ingress replicas. The tests share it, in order."""

import json
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import yaml
from transformers import DiffusionGemmaConfig

from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from tests.support import adapters
from tests.support import cluster as clusters
from tests.support.demo import slowly
from tests.support.images import data_url
from tests.support.manual import blocks, recipes
from tests.support.pdfs import PICTURE, pdf, text
from tests.support.serving import eventually

PAGE = "composing.md"
SEARCH = {"x-api-key": "sk-search-7d41c09be2"}
ADMIN = {"x-api-key": "sk-platform-c81e5b2d47"}
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
ENDLESS = HELLO | {"ignore_eos": True, "max_tokens": 30_000}
WITHOUT_EASEL = "import sys; sys.modules.update(serve_app=None, deployments=None)\n"


def from_the_manual(heading):
    return yaml.safe_load(blocks(PAGE, heading, "yaml")[0])


@pytest.fixture(scope="module")
def cluster():
    """Its own, since tracing is fixed when Serve first starts."""
    with clusters.cluster() as cluster:
        (keys := cluster.home / "keys.yaml").write_text(blocks(PAGE, "Teams", "yaml")[0])
        settings = from_the_manual("Change adapters while it runs")["args"]
        settings |= {"model": DEMO_MODEL, "api_keys_file": str(keys), "downscale_delay_s": 0, "upscale_delay_s": 0}
        application = clusters.application(**settings, min_ingress_replicas=2, max_ingress_replicas=2)
        config = clusters.config(cluster.port, application | from_the_manual("Scale it from outside"))
        cluster.config = config | from_the_manual("Traces")
        cluster.dashboard.put("/api/serve/applications/", json=cluster.config).raise_for_status()
        assert cluster.settled() == "RUNNING", cluster.application()
        cluster.http.headers.update(ADMIN)
        eventually(lambda: cluster.http.get("/health").is_success)
        yield cluster


def python(cluster, code):
    command = [clusters.program("python"), "-c", code]
    done = subprocess.run(command, env=cluster.environment, cwd=cluster.home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_version(folder, seed, rank=4):
    config = DiffusionGemmaConfig.from_dict(Checkpoint(DEMO_MODEL).config())
    return adapters.write(folder, adapters.factors(config=config, seed=seed, rank=rank), lora_alpha=16)


def listed(cluster):
    return [model["id"] for model in cluster.http.get("/v1/models").json()["data"] if model["parent"]]


def total(cluster, name, **labels):
    samples = cluster.metrics()
    return sum(value for each, own, value in samples if each == f"ray_easel_{name}" and labels.items() <= own.items())


def test_a_caller_with_nothing_of_easels_uses_the_handle_and_can_cancel(cluster):
    (example,) = blocks(PAGE, "Call it", "python")
    cancelling = f"stream = easel.options(stream=True).chat_stream.remote({ENDLESS}); next(stream); stream.cancel()\n"
    printed = python(cluster, f"{WITHOUT_EASEL}{example}{cancelling}import time; time.sleep(1)")
    assert "blue\nblue400 messages" in printed
    eventually(lambda: total(cluster, "requests_total", outcome="disconnected"))


def test_a_limit_holds_over_both_ingress_replicas(cluster):
    body = ENDLESS | slowly(256) | {"stream": True}
    with ExitStack() as streams:
        asked = [streams.enter_context(cluster.http.stream("POST", "/chat", json=body, headers=SEARCH)) for _ in "ab"]
        statuses = [cluster.post("/chat", HELLO, headers=SEARCH).status_code for _ in range(12)]
        assert [each.status_code for each in asked] == [200, 200]
    assert statuses == [429] * 12
    eventually(lambda: cluster.post("/chat", HELLO, headers=SEARCH).is_success)
    assert all(cluster.post("/chat", HELLO, headers=SEARCH).is_success for _ in range(6))


def test_a_trace_has_the_model_and_the_counts_of_a_request_with_a_pdf(cluster):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    file = {"type": "file", "file": {"file_data": data_url(pdf(text("Tides") + PICTURE), "application/pdf")}}
    body = {"messages": [{"role": "user", "content": [file]}], "max_tokens": 2, "ignore_eos": True}
    reply = cluster.post("/chat", body, headers={"traceparent": f"00-{trace}-00f067aa0ba902b7-01"}).json()

    def spans():
        files = (cluster.home / "ray/session_latest/logs/serve/spans").iterdir()
        texts = [each for file in files for each in re.findall(r"^\{$.*?^\}$", file.read_text(), re.M | re.S)]
        return {span["name"]: span for span in map(json.loads, texts) if trace in span["context"]["trace_id"]}

    eventually(lambda: {"chat easel-demo", "replica_handle_request Model generate"} <= spans().keys())
    attributes = spans()["chat easel-demo"]["attributes"]
    assert attributes["gen_ai.response.model"] == "easel-demo"
    assert attributes["gen_ai.response.finish_reasons"] == ["length"]
    assert attributes["gen_ai.usage.input_tokens"] == reply["usage"]["prompt_tokens"] > 200
    assert attributes["gen_ai.usage.output_tokens"] == 2


def test_the_manuals_commands_change_adapters_and_restart_nothing(cluster):
    replicas = cluster.replicas()
    write_version(cluster.home / "captain", seed=0)
    ((load, show, unload),) = recipes(PAGE, "Change adapters while it runs")
    cluster.run(load)
    assert [cluster.post("/chat", HELLO | {"model": "captain", "max_tokens": 1}).status_code for _ in range(6)] == [
        200
    ] * 6
    assert cluster.run(show).startswith("captain\t")
    cluster.run(unload)
    assert [cluster.post("/chat", HELLO | {"model": "captain"}).status_code for _ in range(6)] == [404] * 6
    assert cluster.replicas() == replicas


def test_metrics_count_by_key_and_adapter_and_hide_other_names(cluster):
    eventually(lambda: total(cluster, "tokens_total", key="platform", adapter="captain", kind="completion") == 6)
    assert total(cluster, "requests_total", key="search", outcome="overloaded") >= 12
    page = cluster.http.get("/metrics", headers=SEARCH).text
    assert 'key="search"' in page
    assert "platform" not in page


def test_a_reply_keeps_its_version_through_a_replacement_and_the_loss_of_replica_and_controller(cluster):
    folder = cluster.home / "run"
    cluster.run(f"easel adapters load sql {write_version(folder, seed=1)}")
    body = ENDLESS | {"model": "sql:causal", "temperature": 0, "draft_sources": [], "frequency_penalty": 0.5}
    body |= {"stream": True, "return_token_ids": True, "logprobs": True}
    chunks = []
    enough = threading.Event()

    def read():
        with cluster.http.stream("POST", "/chat", json=body) as stream:
            for line in stream.iter_lines():
                if line.startswith("data: {"):
                    chunks.append(json.loads(line.removeprefix("data: ")))
                if enough.is_set():
                    return

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        try:
            eventually(lambda: chunks)
            cluster.run(f"easel adapters load sql {write_version(folder, seed=2)}")
            (old,) = cluster.replicas()
            cluster.process_of(old).kill()
            for controller in cluster.head.descendants("ServeController"):
                controller.kill()
            eventually(lambda: clusters.is_gone(controller) and cluster.head.descendants("ServeController"))
            before = len(chunks)
            eventually(lambda: len(chunks) > before + 30 or reading.done(), 180)
        finally:
            enough.set()
    choices = [chunk["choices"][0] for chunk in chunks]
    tokens = chunks[0]["prompt_token_ids"] + [token for each in choices for token in each.get("token_ids", [])]
    last_scores = [entry["logprob"] for each in choices if each["logprobs"] for entry in each["logprobs"]["content"]][
        -10:
    ]

    def error_under(model):
        scoring = {"model": model, "prompt": tokens, "echo": True, "logprobs": 0, "max_tokens": 0}
        scores = cluster.post("/v1/completions", scoring).json()["choices"][0]["logprobs"]["token_logprobs"]
        return (torch.tensor(scores[-10:]) - torch.tensor(last_scores)).abs().max()

    assert error_under("sql") > 0.1
    cluster.run(f"easel adapters load first {write_version(folder, seed=1)}")
    assert error_under("first") < 0.01


def test_an_adapter_that_a_replica_refuses_changes_nothing(cluster):
    folder = write_version(cluster.home / "wide", seed=3, rank=17)
    refusal = cluster.run(f"easel adapters load sql {folder}", status=1)
    assert f"Easel cannot load sql: adapters: sql: {folder} has the rank 17" in refusal
    assert listed(cluster) == ["sql", "first", "sql:causal", "first:causal"]
    assert cluster.post("/chat", HELLO | {"model": "sql", "max_tokens": 1}).is_success


def test_the_number_that_the_dashboard_sets_holds_and_a_sleeping_server_takes_adapters(cluster):
    def wanted():
        return cluster.application()["deployments"]["Model"]["target_num_replicas"]

    (scale,) = blocks(PAGE, "Scale it from outside", "sh")
    cluster.run(scale)
    assert "external_scaler_enabled" in cluster.run("easel scale --max 1", status=1)
    assert wanted() == 2
    cluster.run(scale.replace(": 2", ": 0"))
    eventually(lambda: cluster.http.get("/health").json()["status"] == "idle")
    assert "has the rank 17" in cluster.run("easel adapters load sql ./wide", status=1)
    assert wanted() == 0
    (application,) = cluster.config["applications"]
    application["args"]["model_owner"] = "rolled out"
    cluster.dashboard.put("/api/serve/applications/", json=cluster.config).raise_for_status()
    eventually(lambda: "rolled out" in cluster.http.get("/v1/models").text, 120)
    assert wanted() == 0
