"""Replicas that die or keep a request waiting, and clients that leave."""

import asyncio
import logging
from http.client import HTTPConnection

import pytest

from serve_app.errors import ReplicaClosed, ReplicaLost
from serve_app.jobs import Accepted, Block
from tests.support.scripts import Q
from tests.support.serving import eventually, serving

HI = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "max_tokens": 99, "stream": True}
LOST = ReplicaLost("killed")


def test_a_reply_goes_on_from_its_blocks_even_within_a_call(server):
    server.model.say(
        [f"<|tool_call>call:f{{a:{Q}Co", LOST], ReplicaClosed("stopped"), f"rk{Q}}}<tool_call|><|tool_response>"
    )
    reply = server.chat(tools=[{"name": "f"}], tool_choice="required", max_tokens=50)
    first, _, last = server.model.jobs
    assert reply.choices[0].message.tool_calls[0].function.arguments == '{"a": "Cork"}'
    assert reply.usage.prompt_tokens == len(first.tokens)
    assert reply.usage.completion_tokens == 19
    assert reply.timings["resumes"] == 1
    assert last.produced == 13
    assert last.max_tokens == 37
    assert len(last.tokens) - len(first.tokens) == 13
    assert last.sampling == first.sampling
    assert last.constraint == first.constraint


def test_one_request_cannot_kill_replicas_in_turn(server):
    server.model.say(*[[LOST]] * 9)
    response = server.post("/chat", HI | {"stream": False})
    assert response.status_code == 503
    assert len(server.model.jobs) == 3


def test_the_wait_for_a_replacement_has_a_limit(start):
    server = start(replica_wait_s=0.5)
    server.model.say(["Some ", LOST], *[ReplicaClosed("stopped")] * 99)
    assert "within 0.5 s" in server.post("/chat", HI | {"stream": False}).json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "sign"),
    [("/chat", ": waiting"), ("/v1/messages", "event: ping"), ("/v1/responses", "event: response.in_progress")],
)
def test_a_long_wait_sends_keep_alives_and_leaving_stops_the_work(start, path, sign):
    server = start(keep_alive_s=0.05)
    server.model.say([asyncio.Event()])
    with server.http.stream("POST", path, json=HI) as response:
        signs = (line for line in response.iter_lines() if line == sign)
        assert [next(signs) for _ in range(3)] == [sign] * 3
        assert server.model.open_jobs == 1
    eventually(lambda: server.model.open_jobs == 0 and server.contexts)
    assert server.contexts[0].outcome == "disconnected"


@pytest.mark.parametrize(
    ("path", "content_type"), [("/chat", "application/json"), ("/v1/systemone", "multipart/form-data; boundary=b")]
)
def test_a_client_that_leaves_during_its_upload_is_logged_as_disconnected(server, caplog, path, content_type):
    connection = HTTPConnection(server.url.removeprefix("http://"))
    with caplog.at_level(logging.INFO, "serve_app"):
        connection.request("POST", path, b"{", {"content-type": content_type, "content-length": "99"})
        eventually(lambda: server.service.drain.open_requests == 1)
        connection.close()
        (line,) = eventually(lambda: [each for each in caplog.messages if f" POST {path} " in each])
    assert f" POST {path} 499 disconnected " in line


def test_a_conversation_keeps_its_session(server):
    opening = [{"role": "system", "content": "S"}, {"role": "user", "content": "A"}]
    server.chat(messages=opening)
    server.chat(messages=[*opening, {"role": "assistant", "content": "B"}, {"role": "user", "content": "C"}])
    server.chat(messages=[opening[0], {"role": "user", "content": "Other"}])
    server.message("X", extra_headers={"X-Claude-Code-Session-Id": "s1"})
    server.chat("Y", extra_headers={"x-session-affinity": "s1"})
    server.respond("Z", prompt_cache_key="s1")
    sessions = server.model.sessions
    assert [sessions.index(session) for session in sessions] == [0, 0, 2, 3, 3, 3]


def test_a_reply_that_a_replicas_memory_cut_short_says_so(tiny_folder, vocabulary, tmp_path):
    async def cramped(job, session):
        yield Accepted()
        yield Block(vocabulary.encode(["123"]), 1, True, finish="length")

    with serving(tiny_folder, cramped, tmp_path) as server:
        reasons = [server.message(max_tokens=limit).stop_reason for limit in (3, 50)]
        assert reasons == ["max_tokens", "model_context_window_exceeded"]
        assert server.chat(max_tokens=50).choices[0].finish_reason == "length"
