"""What the middleware does for an operator: prefixes, roll-outs, draining, metrics and the log."""

import asyncio
import logging
from dataclasses import replace

import httpx
import pytest

from serve_app.api.app import create_app
from serve_app.errors import CheckpointReplaced, ReplicaLost
from serve_app.jobs import Accepted
from tests.support.serving import eventually, frames, serving

HI = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "max_tokens": 99}
PATHS = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]


async def test_under_a_route_prefix_health_and_the_playground_stay_open(start):
    transport = httpx.ASGITransport(create_app(start(api_keys="k").service), root_path="/a b")
    async with httpx.AsyncClient(transport=transport, base_url="http://easel/a b") as http:
        for path, status in (("/health", 200), ("/playground/", 200), ("/playground/app.js", 200), ("/v1", 401)):
            assert (await http.get(path)).status_code == status
        assert 'src="/a%20b/playground/app.js"' in (await http.get("/playground")).text
        assert (await http.post("/v1/messages", json=HI)).json()["error"]["type"] == "authentication_error"
        assert (await http.get("http://easel/a b", headers={"x-api-key": "k"})).json()["name"] == "easel"


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_whose_checkpoint_goes_starts_again_on_the_new_one(start, tiny_folder, tmp_path, path, stream):
    async def replaced(job, session):
        old.service = new.service
        raise CheckpointReplaced
        yield

    new = start(served_model_name="green")
    with serving(tiny_folder, replaced, tmp_path, served_model_name="blue") as old:
        response = old.post(path, HI | {"stream": stream})
    assert response.status_code == 200
    assert '"green"' in response.text
    assert "blue" not in response.text
    assert "Hi<turn|>" in new.model.prompt


def test_a_stream_that_has_begun_is_never_finished_by_another_checkpoint(server):
    server.model.say(["Some text ", ReplicaLost("killed")], CheckpointReplaced())
    assert "roll-out" in frames(server.post("/chat", HI | {"stream": True}))[-1]["error"]["message"]
    assert len(server.model.jobs) == 2


def test_only_a_requests_first_job_can_be_refused_by_the_queue(server):
    server.model.say(["Some ", ReplicaLost("killed")], "more.<turn|>", ReplicaLost("killed"), "<turn|>", "Fine.<turn|>")
    server.chat()
    server.chat()
    assert [job.is_admitted for job in server.model.jobs] == [False, True, False, True, True]


def test_sdks_do_not_send_again_what_has_killed_replicas(server):
    for client, ask in (
        (server.openai, lambda client: client.responses.create(model="any", input="Hi")),
        (server.anthropic, lambda client: client.messages.create(model="any", max_tokens=9, messages=HI["messages"])),
    ):
        server.model.jobs.clear()
        server.model.say(*[[ReplicaLost("killed")]] * 3)
        with pytest.raises(Exception, match="lost 3 model replicas"):
            ask(client.with_options(max_retries=2))
        assert len(server.model.jobs) == 3


def test_a_draining_server_is_unhealthy_and_finishes_only_what_is_open(server):
    server.model.say(["Some ", go_on := asyncio.Event(), "more.<turn|>"])
    with server.http.stream("POST", "/chat", json=HI | {"stream": True}) as response:
        server.service.drain.has_begun = True
        assert server.http.get("/health").status_code == 503
        assert server.post("/chat", HI).status_code == 503
        assert server.http.get("/metrics").status_code == 200
        assert server.service.drain.open_requests == 1
        server.loop.call_soon_threadsafe(go_on.set)
        assert b"more." in response.read()
    eventually(lambda: server.service.drain.open_requests == 0)


def test_metrics_need_the_key_and_are_not_themselves_counted(start):
    server = start(api_keys="k")
    assert server.http.get("/metrics", headers={"x-api-key": "k"}).text.startswith("ray_easel")
    assert server.http.get("/metrics").status_code == 401
    assert [each.status for each in eventually(lambda: server.contexts)] == [401]


@pytest.mark.parametrize("path", PATHS)
def test_a_log_line_says_who_asked_what_ran_it_and_how_it_ended(start, tiny_folder, tmp_path, caplog, path):
    inner = start().model

    async def named(job, session):
        async for update in inner(job, session):
            yield replace(update, replica="r7") if isinstance(update, Accepted) else update

    with serving(tiny_folder, named, tmp_path, api_keys="a,b") as server, caplog.at_level(logging.INFO, "serve_app"):
        reply = server.post(path, HI, headers={"x-api-key": "b", "x-request-id": "mine"}).json()
        (line,) = eventually(lambda: [each for each in caplog.messages if each.startswith(f"id=mine POST {path} 200")])
    assert f" key=#2 reply={reply['id']} replica=r7 finish=end " in line
    assert inner.jobs[0].request_id.startswith("mine/")


def test_a_refusals_line_has_its_path_and_reason_as_text(server, caplog):
    with caplog.at_level(logging.INFO, "serve_app"):
        server.http.get("/v1/models/a%0Aid=forged b?key=sesame")
        (line,) = eventually(lambda: [each for each in caplog.messages if " 404 refused " in each])
    assert " GET /v1/models/a%0Aid%3Dforged%20b 404" in line
    assert ' reason="There is no ' in line
    assert "\n" not in line
    assert "sesame" not in line
