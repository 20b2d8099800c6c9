"""Placement, routing, autoscaling and failures on real Ray nodes."""

import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from serve_app.demo import lessons
from tests.support.cluster import ROOT, closed_port, is_gone
from tests.support.demo import WEATHER, slowly, text_of
from tests.support.serving import eventually

TWO = {"model": "easel-demo", "min_replicas": 2, "min_ingress_replicas": 2}
ELASTIC = {"model": "easel-demo", "min_replicas": 0, "max_batch_size": 1, "upscale_delay_s": 1, "downscale_delay_s": 3}
STORY = {"messages": [{"role": "user", "content": "How do you write?"}], "max_tokens": 500}
ENDLESS = STORY | slowly(256) | {"stream": True, "canvas_length": 1}


def total(cluster, name, **labels):
    return sum(value for found, has, value in cluster.metrics() if found == name and labels.items() <= has.items())


def test_model_replicas_land_on_the_gpu_node_only(cluster):
    cluster.deploy(**TWO)
    on_worker = {process.pid for process in cluster.worker.descendants()}
    assert [replica["pid"] in on_worker for replica in cluster.replicas()] == [True, True]
    assert cluster.replicas("Store")[0]["pid"] not in on_worker


def test_a_conversations_turns_find_their_prefix_and_both_replicas_work(cluster):
    cluster.deploy(**TWO)

    def converse(number):
        messages = []
        hits = []
        for turn in range(5):
            messages.append({"role": "user", "content": f"Repeat: talk {number} turn {turn}"})
            reply = cluster.chat(messages=messages, max_tokens=32)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            hits.append(reply.usage.prompt_tokens_details.cached_tokens > 0)
        return hits[1:]

    # Twice eight, since eight conversations all hash to one replica once in 128 runs.
    with ThreadPoolExecutor(8) as pool:
        hits = [hit for conversation in pool.map(converse, range(16)) for hit in conversation]
    assert sum(hits) >= 0.9 * len(hits)
    names = [replica["replica_id"] for replica in cluster.replicas()]
    eventually(lambda: all(total(cluster, "ray_easel_batch_size_count", replica=name) for name in names))


def test_every_ingress_replica_sees_a_stored_response(cluster):
    cluster.deploy(**TWO)
    stored = cluster.respond("Hello")
    assert len(cluster.replicas("Ingress")) == 2
    assert all(cluster.openai.responses.retrieve(stored.id) == stored for _ in range(20))
    cluster.process_of(cluster.replicas("Store")[0]).kill()
    assert cluster.chat("Hello", seed=0).choices[0].message.content == lessons.GREETING
    eventually(lambda: cluster.http.get(f"/v1/responses/{stored.id}").is_success)


def test_a_reply_survives_the_death_of_every_replica(cluster):
    cluster.deploy(**TWO)
    fields = {"stream": True, "seed": 1, "stream_options": {"include_usage": True}, "extra_body": slowly(100)}
    requests = [fields, fields | {"tools": [{"type": "function", "function": WEATHER | {"strict": True}}]}]
    undisturbed = [list(cluster.chat("How do you write?", **each)) for each in requests]
    victims = [cluster.process_of(replica) for replica in cluster.replicas()]

    streams = [cluster.chat("How do you write?", **each) for each in requests]
    openings = [[next(stream), next(stream)] for stream in streams]
    for victim in victims:
        victim.kill()
    for opening, stream, expected in zip(openings, streams, undisturbed, strict=True):
        chunks = [*opening, *stream]
        assert text_of(chunks) == text_of(expected)
        assert chunks[-1].usage.total_tokens == expected[-1].usage.total_tokens
        assert chunks[-1].timings["resumes"] >= 1
    assert text_of(undisturbed[0]) == lessons.STORY


def cause_rare_events(cluster, seed):
    story = STORY | {"seed": seed}
    empty = {"prompt": "<|turn>user\nRepeat: a<turn|>\n<|turn>model\na", "seed": seed}
    cluster.post("/v1/completions", empty)  # a retry
    cluster.post("/chat", story | {"response_format": {"type": "json_schema", "schema": {"const": 7}}})  # a repair
    stopping = {"prompt": '<|turn>user\nRepeat: "a b c<turn|>\n<|turn>model\n', "seed": seed}
    unfinished = {"type": "json_schema", "schema": {"type": "string"}}
    cluster.post("/v1/completions", stopping | {"response_format": unfinished})  # an ending
    cluster.post("/chat", story | {"prediction": {"content": lessons.STORY}, "temperature": 0})  # accepted drafts
    with ThreadPoolExecutor(1) as pool:  # A request that has every place gives one up: a preemption.
        crowd = pool.submit(cluster.post, "/chat", story | slowly(20) | {"n": 16, "prompt_cache_key": "one"})
        while not crowd.done():
            cluster.chat("Hello", prompt_cache_key="one", max_tokens=1)


def test_the_grafana_dashboard_shows_every_metric_and_no_other(cluster):
    cluster.deploy(**TWO)
    dashboard = json.loads((ROOT / "docs/deploy/grafana.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])

    def families(names):
        return {re.sub("_(bucket|count|sum|total)$", "", name) for name in names if name.startswith("ray_easel")}

    shown = set(re.findall(r"ray_\w+", queries))
    for seed in range(8):  # A counter appears with its first event, and a round may not cause them all.
        cause_rare_events(cluster, seed)
        time.sleep(4)  # Ray exports every three seconds.
        if shown <= (exported := {name for name, _, _ in cluster.metrics()}):
            break
    assert not shown - exported
    assert families(shown) == families(exported)
    assert total(cluster, "ray_easel_requests_total", protocol="chat", outcome="ok", model="easel-demo") > 0
    assert total(cluster, "ray_easel_finishes_total", reason="end") > 0
    assert total(cluster, "ray_easel_request_seconds_sum") > total(cluster, "ray_easel_first_block_seconds_sum") / 16
    assert total(cluster, "ray_easel_step_seconds_count") == pytest.approx(
        total(cluster, "ray_easel_batch_size_count"), 0.2
    )


def test_a_redeploy_drains_running_streams(cluster):
    cluster.deploy(**TWO)
    old = [cluster.process_of(replica) for name in ("Model", "Ingress") for replica in cluster.replicas(name)]
    cluster.deploy(wait=False, **ELASTIC)
    streams = []

    def is_draining():
        """Building the new config takes no fixed time, so replies keep coming until one is surely caught by it."""
        streams.append(cluster.chat("How do you write?", stream=True, seed=0, extra_body=slowly(100)))
        time.sleep(2)
        return cluster.replicas(state="STOPPING") or any(map(is_gone, old))

    eventually(is_draining, 120)
    for *_, last in streams:
        assert last.choices[0].finish_reason is not None
        assert last.timings["resumes"] == 0
    eventually(lambda: all(map(is_gone, old)))


def test_load_scales_it_from_zero_to_two_and_back_and_probes_do_not(cluster):
    cluster.deploy(**ELASTIC)

    def probe():
        assert cluster.http.get("/v1/models").is_success
        assert cluster.http.get("/server_info").json()["settings"]["min_replicas"] in (0, 2)
        return cluster.http.get("/health").json()["status"] == "idle" and not cluster.replicas(state=None)

    eventually(probe)
    assert all(probe() for _ in range(30))
    busy = True

    def keep_asking(_):
        answers = set()
        while busy:
            answers.add(text_of(cluster.chat("Hello", stream=True, seed=0, extra_body=slowly(60))))
        return answers

    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(keep_asking, range(3))
        try:
            eventually(lambda: len(cluster.replicas()) == 2, 240)
        finally:
            busy = False
    assert set().union(*answers) == {lessons.GREETING}
    eventually(probe)
    asleep = cluster.http.get("/server_info").json()
    assert asleep["replicas"] == []
    assert asleep["backends"]["attention"] == "torch"


def test_the_ingress_scales_too(cluster):
    cluster.deploy(**ELASTIC)
    body = json.dumps(STORY | slowly(256)).encode()
    request = b"POST /chat HTTP/1.1\r\nHost: easel\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    with ExitStack() as connections:
        for _ in range(100):
            connections.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(cluster.url).port))).sendall(
                request
            )
        eventually(lambda: len(cluster.replicas("Ingress", state=None)) == 2)


def test_a_key_that_fills_the_replica_and_the_queue_does_not_hold_up_another(cluster):
    limits = {"max_replicas": 1, "max_batch_size": 2, "max_queued_requests": 2, "max_ingress_replicas": 1}
    cluster.deploy(model="easel-demo", api_keys=["a", "b"], keep_alive_s=0.2, **limits)
    eventually(lambda: len(cluster.replicas(state=None)) == len(cluster.replicas("Ingress", None)) == 1)
    request = cluster.http.build_request("POST", "/chat", json=ENDLESS, headers={"x-api-key": "a"})
    held = [cluster.http.send(request, stream=True) for _ in range(7)]
    assert [response.status_code for response in held] == [200] * 6 + [429]
    hello = {"messages": [{"role": "user", "content": "Hello"}], "seed": 0}
    reply = cluster.post("/chat", hello, headers={"x-api-key": "b"}).json()
    assert reply["choices"][0]["message"]["content"] == lessons.GREETING
    assert cluster.http.send(request).status_code == 429  # so none of the first key's had finished
    for response in held:
        response.close()


@pytest.fixture(scope="module")
def cramped(cluster):
    with closed_port() as port:
        limits = {"max_replicas": 1, "max_batch_size": 1, "max_queued_requests": 1, "keep_alive_s": 0.2}
        stalls = {"stall_timeout_s": 1, "prefill_chunk": 32768, "max_resumes": 0}
        cluster.deploy(
            model="easel-demo", max_ingress_replicas=1, store=f"redis://127.0.0.1:{port}", **limits, **stalls
        )
        eventually(lambda: len(cluster.replicas(state=None)) == len(cluster.replicas("Ingress", None)) == 1)
        yield cluster


def test_a_full_queue_refuses_at_once_and_empties_when_clients_leave(cramped):
    held = [cramped.http.send(cramped.http.build_request("POST", "/chat", json=ENDLESS), stream=True) for _ in range(3)]
    assert [response.status_code for response in held] == [200] * 3  # one runs, one is next, and one is queued
    for path, status in (("/chat", 429), ("/v1/messages", 529)):
        refused = cramped.post(path, ENDLESS)
        assert refused.status_code == status
        assert refused.headers["retry-after"] == "2"
    assert ": waiting" in held[2].iter_lines()
    for response in held:
        response.close()
    eventually(lambda: cramped.post("/chat", STORY, timeout=20).is_success)


def test_a_store_that_is_down_fails_only_what_needs_it(cramped):
    assert cramped.post("/v1/responses", {"input": "Hello"}).status_code == 503
    assert cramped.respond("Hello", store=False, temperature=0).output_text == lessons.GREETING


def test_a_stuck_engine_is_replaced(cramped):
    stuck = cramped.process_of(cramped.replicas()[0])
    one_long_step = {"prompt": [30] * 32_000, "max_tokens": 1}
    refusal = cramped.post("/v1/completions", one_long_step)
    assert refusal.status_code == 503
    assert refusal.headers["x-should-retry"] == "false"
    eventually(lambda: is_gone(stuck))
    assert cramped.chat("Hello", seed=0).choices[0].message.content == lessons.GREETING


def test_a_wrong_setting_stops_start_up_with_one_line(cluster):
    cluster.deploy(wait=False, max_replica=2)
    eventually(lambda: cluster.application()["status"] == "DEPLOY_FAILED")
    message = cluster.application()["message"]
    assert message.endswith("max_replica (from args) is not a setting. Did you mean max_replicas?")
    assert "Traceback" not in message
    assert cluster.dashboard.get("/").is_success
