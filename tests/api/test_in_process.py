"""The methods of a Ray handle, over the application alone."""

import asyncio
import pickle

import pytest
from starlette.exceptions import HTTPException

from deployments.handle_methods import HandleMethods
from serve_app.api.app import create_app
from serve_app.api.in_process import InProcessClient
from serve_app.errors import GenerationFailed, Overloaded
from tests.support.serving import frames

HI = [{"role": "user", "content": "Hi"}]
METHODS = pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("chat", "/v1/chat/completions", {"messages": HI}),
        ("completions", "/v1/completions", {"prompt": "Hi"}),
        ("responses", "/v1/responses", {"input": "Hi"}),
        ("messages", "/v1/messages", {"messages": HI, "max_tokens": 9}),
    ],
)


@pytest.fixture
def server(start):
    server = start(api_keys=["key"])
    server.http.headers["x-api-key"] = "key"
    server.handle = HandleMethods()
    server.handle._client = InProcessClient(create_app(server.service))
    return server


def shape(value):
    """Without ids and times."""
    if isinstance(value, dict):
        return {name: shape(each) for name, each in value.items() if not name.endswith(("id", "created", "_at"))}
    return list(map(shape, value)) if isinstance(value, list) else value


async def collected(events):
    return [event async for event in events]


@METHODS
def test_each_method_gives_what_its_route_gives_and_needs_no_key(server, method, path, body):
    whole = server.run(getattr(server.handle, method)(body | {"stream": True}))
    assert shape(whole) == shape(server.post(path, body).json())
    events = server.run(collected(getattr(server.handle, f"{method}_stream")(body)))
    assert shape(events) == shape(frames(server.post(path, body | {"stream": True})))


@METHODS
@pytest.mark.parametrize(
    ("script", "status"), [(Overloaded("Busy."), 429), (["Some words first", GenerationFailed("Busy.")], 500)]
)
def test_a_failure_before_or_within_a_stream_has_its_status_and_message(server, method, path, body, script, status):
    server.model.block_size = 1
    server.model.say(script, script)
    body = body | {"max_tokens": 99}
    for call in (getattr(server.handle, method)(body), collected(getattr(server.handle, f"{method}_stream")(body))):
        with pytest.raises(HTTPException) as raised:
            server.run(call)
        pickled = pickle.dumps(raised.value)
        assert b"serve_app" not in pickled
        assert str(pickle.loads(pickled)) == f"{status}: Busy."


@pytest.mark.parametrize(("body", "cause"), [("Hi", "must be a dictionary"), ({"messages": {1}}, "written as JSON")])
def test_a_body_that_is_not_json_is_a_bad_request(server, body, cause):
    for call in (server.handle.chat(body), collected(server.handle.chat_stream(body))):
        with pytest.raises(HTTPException, match=f"400: .*{cause}"):
            server.run(call)


def test_a_caller_does_not_see_what_a_key_has_stored(server):
    stored = server.post("/v1/responses", {"input": "Hi"}).json()
    with pytest.raises(HTTPException) as raised:
        server.run(server.handle.responses({"input": "And?", "previous_response_id": stored["id"]}))
    assert raised.value.code == "previous_response_not_found"


@pytest.mark.parametrize("streams", [False, True])
def test_cancelling_stops_the_job(server, streams):
    server.model.say(["Some words", asyncio.Event()])
    body = {"messages": HI}

    async def cancel_midway():
        task = asyncio.create_task(collected(server.handle.chat_stream(body)) if streams else server.handle.chat(body))
        for has_jobs in (False, True):
            while bool(server.model.open_jobs) == has_jobs:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            task.cancel()
        return task

    task = server.run(asyncio.wait_for(cancel_midway(), 30))
    assert task.cancelled()
