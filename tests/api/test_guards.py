"""What every request passes through: keys, the reading of its body, limits, CORS and the log."""

import gzip
import json
import logging

import pytest

from serve_app.api.http.body import MAX_BODY_BYTES
from serve_app.errors import Overloaded
from tests.support.serving import eventually

CHAT = "/v1/chat/completions"
JSON = {"content-type": "application/json"}
BODY = '{"messages": [{"role": "user", "content": "Café"}],\r\n "max_tokens": "9"}'
HI = json.loads(BODY)


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_keys_guard_every_route_but_health_and_the_page(start):
    server = start(api_keys="one,two")
    paths = server.http.get("/openapi.json", headers=bearer("one")).json()["paths"]
    for path, methods in [*paths.items(), ("/chat", ["post"]), ("/openapi.json", ["get"]), ("/absent", ["get"])]:
        for method in methods:
            for headers in ({}, bearer("three"), {"authorization": "Bearer"}, {"x-api-key": "on"}):
                status = server.http.request(method, path, headers=headers).status_code
                assert status == (200 if path.endswith("/health") else 401)
    assert server.http.get("/playground").status_code == 200
    assert server.http.get("/playground/app.js").status_code == 200
    for headers in (
        bearer("two"),
        {"x-api-key": "one"},
        {"authorization": "bearer one"},
        bearer("x") | {"x-api-key": "two"},
    ):
        assert server.post(CHAT, HI, headers=headers).status_code == 200
    assert server.post("/v1/messages", HI).json()["error"]["type"] == "authentication_error"


def test_keys_share_neither_stored_responses_nor_prefixes(start):
    server = start(api_keys="one,two")
    mine = server.post("/v1/responses", {"input": "Hi"}, headers=bearer("one")).json()
    path = f"/v1/responses/{mine['id']}"
    theirs = bearer("two")
    for method, route in (("get", path), ("get", f"{path}/input_items"), ("delete", path)):
        assert server.http.request(method, route, headers=theirs).status_code == 404
    for fields in ({"previous_response_id": mine["id"]}, {"input": [{"id": mine["output"][0]["id"]}]}):
        assert server.post("/v1/responses", {"input": "Hi"} | fields, headers=theirs).status_code == 400
    assert server.http.get(path, headers={"x-api-key": "one"}).status_code == 200
    server.post(CHAT, HI, headers=theirs)
    assert len({job.owner for job in server.model.jobs}) == 2


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (BODY.encode("utf-8-sig"), JSON),
        (BODY.encode("utf-16"), JSON),
        (BODY.encode(), {"content-type": "Application/JSON; charset=ISO-8859-1"}),
        (BODY.encode("latin-1"), {"content-type": "application/json; charset=ISO-8859-1"}),
        (BODY.encode(), {}),
        (gzip.compress(BODY.encode(), mtime=0), JSON | {"content-encoding": "gzip"}),
    ],
)
def test_bodies_as_people_send_them(server, content, headers):
    assert server.http.post(CHAT, content=content, headers=headers).status_code == 200
    assert "Café" in server.model.prompt
    assert server.model.jobs[0].max_tokens == 9


def test_a_lone_surrogate_is_replaced_wherever_it_is(server):
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": "\\ud83d"}'}
    body = json.dumps({"input": [{"role": "user", "content": "cut \ud83d"}, call], "metadata": {"\ud83d": "\ud83d"}})
    assert server.http.post("/v1/responses", content=body, headers=JSON).json()["metadata"] == {"\ufffd": "\ufffd"}
    assert "cut \ufffd" in server.model.prompt


@pytest.mark.parametrize(
    ("content", "headers", "named"),
    [
        (b"", JSON, "not valid JSON"),
        (b'{"a": 1,}', JSON, "column 9"),
        (b"[]", JSON, "JSON object"),
        (b'{"temperature": NaN}', JSON, "NaN"),
        (b'{"a": 1e999}', JSON, "this large"),
        (b'{"a": ' + b"9" * 5000 + b"}", JSON, "digits"),
        (b'{"a":' * 200 + b"1" + b"}" * 200, JSON, "nested"),
        (b"[" * 10**5, JSON, "nested"),
        (b'{"a": "\xff"}', JSON, "UTF-8"),
        (gzip.compress(b"{}"), JSON, "Content-Encoding"),
        (b"{}", JSON | {"content-encoding": "gzip"}, "not valid gzip"),
        (b"{}", JSON | {"content-encoding": "br"}, "'br'"),
        (b"{}", {"content-type": "text/plain"}, "Content-Type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_gets_its_cause(server, content, headers, named):
    response = server.http.post(CHAT, content=content, headers=headers)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_the_body_is_limited_however_it_comes(server):
    large = b" " * (MAX_BODY_BYTES + 1)
    for content, headers in ((large, {}), (iter([large]), {}), (gzip.compress(large), {"content-encoding": "gzip"})):
        response = server.http.post("/v1/messages", content=content, headers=JSON | headers)
        assert response.status_code == 413
        assert response.json()["error"]["type"] == "request_too_large"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": HI["messages"] * 20_001}, "20,000 messages"),
        ({"tools": [{"name": f"t{n}"} for n in range(1025)]}, "1,024 tools"),
        ({"tools": [{"name": "t", "parameters": {"description": "x" * 2**21}}]}, "too large"),
        ({"stop": "x" * 257}, "256 characters"),
    ],
)
def test_stated_limits(server, fields, named):
    assert named in server.post(CHAT, HI | fields).json()["error"]["message"]


def test_a_full_queue_is_429_before_any_stream(server):
    server.model.say(Overloaded("full"), Overloaded("full"))
    for path, body in ((CHAT, HI), ("/v1/responses", {"input": "Hi"})):
        response = server.post(path, body | {"stream": True})
        assert response.status_code == 429
        assert response.headers["retry-after"] == "2"


def test_cors_is_off_unless_origins_are_named(start):
    asking = {"origin": "https://app.example", "access-control-request-method": "POST"}
    allowed = start(cors_allow_origins="https://app.example", api_keys="k").http.options(CHAT, headers=asking)
    assert allowed.headers["access-control-allow-origin"] == "https://app.example"
    assert "access-control-allow-origin" not in start().http.options(CHAT, headers=asking).headers


@pytest.mark.parametrize("raw", [False, True])
def test_one_log_line_a_request_with_no_prompt_or_key_unless_asked(start, caplog, raw):
    server = start(api_keys="sesame", log_raw_text=raw)
    with caplog.at_level(logging.INFO, "serve_app"):
        response = server.post(CHAT, HI, headers=bearer("sesame"))
        (line,) = eventually(lambda: [each for each in caplog.messages if response.headers["x-request-id"] in each])
    assert f"POST {CHAT} 200 ok" in line
    assert "predicted_n=6" in line
    assert ("Café" in caplog.text) == raw
    assert ("Fine." in caplog.text) == raw
    assert "sesame" not in caplog.text
