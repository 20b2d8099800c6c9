"""Messages, as Anthropic's SDK sees it."""

import asyncio

import anthropic
import pytest

from serve_app.errors import Overloaded
from tests.support.scripts import Q, calling
from tests.support.serving import eventually, frames

TIDES = {"name": "tides", "description": "Tide times.", "input_schema": {"type": "object"}}
ADAPTIVE = {"type": "adaptive"}
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 99}
FULL_TURN = "<|channel>thought\nLook.<channel|>Checking." + calling("tides", f"port:{Q}Cork{Q}")


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(use, content, **fields):
    return {"type": "tool_result", "tool_use_id": use, "content": content, **fields}


def used(name, id="t1"):
    return {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": name, "input": {}}]}


def test_a_whole_message_is_the_collected_stream(server):
    server.model.say(FULL_TURN, FULL_TURN)
    server.model.cached_tokens = 4
    whole = server.message(tools=[TIDES], thinking=ADAPTIVE)
    with server.anthropic.messages.stream(model="any", tools=[TIDES], thinking=ADAPTIVE, **HI) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, use = message.content
        assert thinking.thinking == "Look."
        assert text.text == "Checking."
        assert use.name == "tides"
        assert use.input == {"port": "Cork"}
        assert message.stop_reason == "tool_use"
        assert message.usage.cache_read_input_tokens == 4
        assert message.usage.input_tokens == len(server.model.jobs[0].tokens) - 4
    assert whole.timings["predicted_n"] == whole.usage.output_tokens
    assert streamed.usage.output_tokens == whole.usage.output_tokens


def test_every_event_is_named_and_every_block_is_stopped(server):
    server.model.block_size = 99
    server.model.say(FULL_TURN)
    response = server.post("/v1/messages?beta=true", HI | {"stream": True, "tools": [TIDES], "thinking": ADAPTIVE})
    names = [line[7:] for line in response.text.splitlines() if line.startswith("event: ")]
    assert names == [frame["type"] for frame in frames(response)]
    start, delta, stop = (f"content_block_{end}" for end in ("start", "delta", "stop"))
    assert names == [
        "message_start",
        "ping",
        start,
        delta,
        delta,
        stop,
        *[start, delta, stop] * 2,
        "message_delta",
        "message_stop",
    ]


@pytest.mark.parametrize(
    ("script", "fields", "reason", "sequence"),
    [
        ("Hi<turn|>", {}, "end_turn", None),
        ("Hi there<turn|>", {"max_tokens": 1}, "max_tokens", None),
        ("Hi there<turn|>", {"stop_sequences": ["x", "the"]}, "stop_sequence", "the"),
        ("x" * 99, {"max_tokens": 128_000}, "model_context_window_exceeded", None),
    ],
)
def test_stop_reasons(start, script, fields, reason, sequence):
    server = start(max_context_length=60)
    server.model.say(script)
    message = server.message(**{"max_tokens": 20} | fields)
    assert message.stop_reason == reason
    assert message.stop_sequence == sequence


def test_an_omitted_thought_comes_back_through_its_signature(server):
    server.model.say(FULL_TURN)
    omitted = ADAPTIVE | {"display": "omitted"}
    first = server.message(tools=[TIDES], thinking=omitted)
    assert first.content[0].thinking == ""
    history = [*HI["messages"], {"role": "assistant", "content": first.content}]
    server.message(messages=[*history, user(result(first.content[2].id, "no", is_error=True))], thinking=omitted)
    assert "<|channel>thought\nLook.\n<channel|>Checking.<|tool_call>" in server.model.prompt
    assert f"response:tides{{error:{Q}no{Q}}}" in server.model.prompt


def test_a_spent_thinking_budget_closes_the_thought(server):
    server.model.say(
        ["<|channel>thought\nabcdefghij", asyncio.Event()], "<|channel>thought\nmore<channel|>Done.<turn|>"
    )
    message = server.message(thinking={"type": "enabled", "budget_tokens": 12})
    assert message.content[0].thinking == "abc"
    assert message.content[1].text == "Done."
    assert message.stop_reason == "end_turn"
    assert server.model.prompt.endswith("<|channel>thought\nabc<channel|>")
    assert server.model.jobs[1].max_tokens == 500 - 13
    assert server.model.jobs[1].produced == 13
    eventually(lambda: server.model.open_jobs == 0)


def test_a_final_assistant_message_is_continued(server):
    server.model.say(" is blue.<turn|>")
    message = server.message(messages=[*HI["messages"], {"role": "assistant", "content": "The sky"}])
    assert server.model.prompt.endswith("<|turn>model\nThe sky")
    assert message.content[0].text == " is blue."


def test_what_varies_between_claude_codes_turns_does_not_reach_the_prompt(server):
    for version, content in enumerate(["Hi", [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]]):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: v={version};", "Be brief.")]
        server.message(
            system=system, messages=[{"role": "user", "content": content}, {"role": "system", "content": "Now"}]
        )
    assert server.model.jobs[0].tokens == server.model.jobs[1].tokens
    assert server.model.prompt.startswith("<bos><|turn>system\nBe brief.<turn|>")
    assert server.model.prompt.endswith("<|turn>system\nNow<turn|>\n<|turn>model\n")


def test_a_deferred_tool_is_declared_where_it_is_referred_to(server):
    tools = [{"name": "find", "input_schema": {}}, TIDES | {"defer_loading": True}]
    server.model.say(calling("find"), calling("tides"))
    server.message(tools=tools)
    before = server.model.prompt
    found = user(result("t1", [{"type": "tool_reference", "tool_name": "tides"}]))
    assert server.message(tools=tools, messages=[*HI["messages"], used("find"), found]).content[0].name == "tides"
    assert "declaration:tides" not in before
    assert "declaration:tides" in server.model.prompt.removeprefix(before)
    assert server.model.prompt.startswith(before)


def test_tools_may_be_added_and_removed_along_the_way(server):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "wind"}}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tides"}}
    server.model.say(calling("wind"), calling("tides"))
    messages = [*HI["messages"], {"role": "system", "content": [added, removed]}]
    assert [server.message(tools=[TIDES], messages=messages).content[0].type for _ in range(2)] == ["tool_use", "text"]
    assert "tides is no longer available" in server.model.prompt


def test_a_text_document_is_shown_and_a_damaged_pdf_is_refused(server):
    text = {"type": "document", "title": "Log", "source": {"type": "text", "media_type": "text/plain", "data": "Fog."}}
    server.message(messages=[user(text, {"type": "text", "text": "Sum up."})])
    assert "Log\nFog.\nSum up." in server.model.prompt
    with pytest.raises(anthropic.BadRequestError, match="PDF"):
        server.message(
            messages=[user(text | {"source": {"type": "base64", "media_type": "application/pdf", "data": "AA"}})]
        )


def test_the_count_is_the_real_count(server):
    schema = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    fields = {"system": "Be brief.", "tools": [TIDES], "thinking": ADAPTIVE, "output_config": schema}
    counted = server.anthropic.messages.count_tokens(model="any", messages=HI["messages"], **fields)
    assert counted.input_tokens == server.message(**fields).usage.input_tokens


def test_every_failure_is_in_anthropics_envelope(server):
    server.model.say(Overloaded("full"), ZeroDivisionError("/secret/path"))
    responses = [
        (server.post("/v1/messages", HI | {"stream": True}), 529, "overloaded_error", "full"),
        (server.post("/v1/messages", HI), 500, "api_error", "Internal error"),
        (server.post("/v1/messages", {"messages": HI["messages"]}), 400, "invalid_request_error", "max_tokens"),
        (server.http.post("/v1/messages", data={"a": "b"}), 400, "invalid_request_error", "Content-Type"),
        (server.http.get("/v1/messages"), 405, "invalid_request_error", "GET"),
        (server.http.get("/v1/messages/batches"), 404, "not_found_error", "route"),
        (
            server.post("/v1/messages", HI | {"system": "x" * 5000}),
            400,
            "invalid_request_error",
            " tokens > 4095 maximum",
        ),
    ]
    for response, status, kind, words in responses:
        body = response.json()
        assert response.status_code == status
        assert body["type"] == "error"
        assert body["error"]["type"] == kind
        assert words in body["error"]["message"]
        assert "secret" not in response.text
        assert body["request_id"] == response.headers["request-id"]
    assert responses[0][0].headers["retry-after"]


def test_a_failure_in_a_stream_is_an_error_event(server):
    server.model.say(["Some ", ZeroDivisionError()])
    response = server.post("/v1/messages", HI | {"stream": True})
    assert "event: error\n" in response.text
    assert frames(response)[-1]["error"]["type"] == "api_error"


def test_disable_parallel_tool_use_ends_the_reply_at_its_first_call(server):
    for disabled, count in ((False, 2), (True, 1)):
        server.model.say("<|tool_call>call:tides{}call:tides{}<tool_call|><|tool_response>")
        message = server.message(tools=[TIDES], tool_choice={"type": "auto", "disable_parallel_tool_use": disabled})
        assert [block.type for block in message.content] == ["tool_use"] * count


def test_search_results_and_a_compaction_are_shown_and_a_redacted_thought_is_not(server):
    found = {"type": "search_result", "title": "Cork", "source": "log 7", "content": [{"type": "text", "text": "Fog."}]}
    said = [{"type": "redacted_thinking", "data": "secret"}, {"type": "compaction", "content": "We spoke of tides."}]
    server.message(messages=[user(found), {"role": "assistant", "content": said}, *HI["messages"]], thinking=ADAPTIVE)
    assert "user\nCork (log 7)\nFog.<turn|>\n<|turn>model\nWe spoke of tides.<turn|>" in server.model.prompt


def test_a_deferred_tool_that_nothing_could_find_is_declared_at_the_start(server):
    for finders in ([], [{"type": "tool_search_tool_regex_20251119", "name": "search"}, {"name": "other"}]):
        server.message(tools=[*finders, TIDES | {"defer_loading": True}])
        assert "declaration:tides" in server.model.prompt
