"""What happens to an answer or a call that its grammar allowed, but its schema does not."""

import pytest

from serve_app.jobs import Accepted, Block
from tests.support.scripts import calling
from tests.support.serving import frames, serving

HI = {"messages": [{"role": "user", "content": "Hi"}]}
SET = {"type": "array", "uniqueItems": True}
ANSWER = HI | {"response_format": {"type": "json_schema", "schema": SET}}
TOOLS = HI | {"tools": [{"name": "f", "parameters": {"properties": {"a": SET}}, "strict": True}]}


def test_a_miss_is_tried_again_with_another_seed_before_the_client_sees_it(server):
    server.model.say("[100, 100]<turn|>", "[100, 200]<turn|>")
    chunks = frames(server.post("/chat", ANSWER | {"stream": True}))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "[100, 200]"
    assert chunks[-1]["timings"]["retries"] == 1
    assert chunks[-1]["timings"]["predicted_n"] == 11
    assert len({job.sampling.seed for job in server.model.jobs}) == 2


@pytest.mark.parametrize(
    ("body", "script", "tries"),
    [
        (ANSWER, "[1, 1]<turn|>", 3),
        (ANSWER | {"decoding": "causal", "temperature": 0}, "[1, 1]<turn|>", 1),
        (TOOLS, "Calling it now." + calling("f", "a:[1,1]"), 3),
    ],
)
def test_misses_fail_by_the_keywords_name(server, body, script, tries):
    server.model.say(*[script] * 4)
    response = server.post("/chat", body)
    assert response.status_code == 422
    assert response.json()["error"]["code"] == "invalid_output"
    assert "'uniqueItems' at $" in response.text
    assert len(server.model.jobs) == tries


def test_an_invalid_call_is_not_sent_after_text_that_was(server):
    server.model.say("Calling it now." + calling("f", "a:[1,1]"))
    text = server.post("/chat", TOOLS | {"stream": True}).text
    assert "Calli" in text
    assert "tool_calls" not in text
    assert "uniqueItems" in text


def test_a_reply_that_the_limit_cut_is_not_validated(server):
    server.model.say("[1, 1, 1]<turn|>")
    assert server.post("/chat", ANSWER | {"max_tokens": 6}).json()["choices"][0]["finish_reason"] == "length"


def test_on_incomplete_is_the_requests_or_else_the_settings(start):
    for server, expected in ((start(), [False, True, False]), (start(on_incomplete="FAIL"), [True, True, False])):
        for fields in ({}, {"on_incomplete": "fail"}, {"on_incomplete": "finish"}):
            server.post("/chat", TOOLS | fields)
        assert [job.constraint.fails_if_incomplete for job in server.model.jobs] == expected


def test_an_ending_is_counted(tiny_folder, vocabulary, tmp_path):
    async def ended(job, session):
        yield Accepted()
        yield Block(vocabulary.encode_raw("[]<turn|>"), 1, True, finish="stop", endings=1)

    with serving(tiny_folder, ended, tmp_path) as server:
        timings = server.post("/chat", ANSWER).json()["timings"]
    assert timings["endings"] == 1
    assert timings["repairs"] == 0
