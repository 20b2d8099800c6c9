"""Nothing in a conversation's past may make every later turn fail."""

import base64

import pytest

from tests.support.images import data_url, encoded, noise

CSV, PDF = "port,depth\nCôte,12\n", b"%PDF-1.7 and so on"
LATER = [{"role": "assistant", "content": "Seen."}, {"role": "user", "content": "And?"}]


def attachments(data, kind):
    """In each protocol."""
    url, source = data_url(data, kind), {"type": "base64", "media_type": kind, "data": base64.b64encode(data).decode()}
    return {
        "/chat": {"type": "file", "file": {"filename": "a.file", "file_data": url}},
        "/v1/responses": {"type": "input_file", "filename": "a.file", "file_data": url},
        "/v1/messages": {"type": "document", "title": "a.file", "source": source},
    }.items()


def send(server, path, messages):
    return server.post(path, {"input" if "responses" in path else "messages": messages, "max_tokens": 9})


@pytest.mark.parametrize("data", [CSV.encode(), CSV.replace("\n", "\r\n").encode("utf-8-sig"), CSV.encode("utf-16")])
def test_a_text_file_is_shown_however_it_was_saved(server, data):
    for path, part in attachments(data, "text/csv"):
        assert send(server, path, [{"role": "user", "content": [part]}]).status_code == 200
        assert f"user\na.file\n{CSV.strip()}<turn|>" in server.model.prompt


@pytest.mark.parametrize(
    ("data", "kind", "named"), [(PDF, "application/pdf", "PDF"), (b"\xff\xd8\x80", "image/heic", "not UTF-8")]
)
def test_another_file_is_refused_when_it_is_new_and_then_only_mentioned(server, data, kind, named):
    for path, part in attachments(data, kind):
        first = {"role": "user", "content": [part]}
        assert named in send(server, path, [first]).json()["error"]["message"]
        for rest in (LATER, LATER[1:]):
            assert send(server, path, [first, *rest]).status_code == 200
            assert "cannot be shown to you: a.file" in server.model.prompt


def test_a_pdf_in_or_beside_a_result_is_mentioned(server):
    part = dict(attachments(PDF, "application/pdf"))["/v1/messages"]
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "read"}]}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [part]}
    assert send(server, "/v1/messages", [use, {"role": "user", "content": [result, part]}]).status_code == 200
    assert server.model.prompt.count("cannot be shown") == 2


def test_a_stored_file_is_shown_again_and_a_lost_response_has_openais_code(server):
    first = server.respond(
        [{"role": "user", "content": [dict(attachments(CSV.encode(), "text/csv"))["/v1/responses"]]}]
    )
    server.respond("And?", previous_response_id=first.id)
    assert "Côte" in server.model.prompt
    error = server.post("/v1/responses", {"input": "a", "previous_response_id": "resp_0"}).json()["error"]
    assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")


def test_an_image_may_come_as_a_file(server):
    for path, part in attachments(encoded(noise(1)), "image/png"):
        send(server, path, [{"role": "user", "content": [part]}])
    assert [len(job.images) for job in server.model.jobs] == [1] * 3


@pytest.mark.parametrize(
    "content",
    [
        "<think>\nLook it up.\n</think>\n\nOne moment.",
        [{"type": "thinking", "thinking": "Look it up."}, {"type": "text", "text": "One moment."}],
        [{"type": "reasoning", "text": "Look it up."}, {"type": "text", "text": "One moment."}],
        [
            {"type": "thinking", "thinking": [{"type": "text", "text": "Look it up."}]},
            {"type": "text", "text": "One moment."},
        ],
    ],
)
def test_a_replayed_thought_is_a_thought_in_any_form(server, content):
    for said in ({"content": content}, {"content": "One moment.", "reasoning": "Look it up."}):
        called = {"role": "assistant", "tool_calls": [{"id": "c", "name": "f"}]} | said
        server.post("/chat", {"messages": [LATER[1], called, {"role": "tool", "content": "4"}], "think": True})
    assert server.model.jobs[0].tokens == server.model.jobs[1].tokens
    assert "Look it up." in server.model.prompt


def test_no_tokens_warms_the_cache(real):
    fields = {
        "system": "You teach knots. " * 20,
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "any"},
    }
    warming = real.message("One", max_tokens=0, **fields)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert real.message("Two", max_tokens=40, **fields).usage.cache_read_input_tokens > 200
