"""What each protocol's fields for calls and schemas let the model write."""

import pytest

from serve_app.engine.decoding.grammar import Grammars
from tests.support.scripts import Q, call, calling

HI = [{"role": "user", "content": "Hi"}]
CHAT = "/chat"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
BODIES = {CHAT: {"messages": HI}, RESPONSES: {"input": HI}, MESSAGES: {"messages": HI, "max_tokens": 99}}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
REPLIES = {
    "text": "Hello<turn|>",
    "json": '{"n": 1}<turn|>',
    "other json": '{"n": true}<turn|>',
    "f": calling("f", "n:1"),
    "invalid f": calling("f", "n:true"),
    "f twice": call("f", "n:1") + calling("f", "n:2"),
    "g": calling("g"),
    "digits": calling("h", f"input:{Q}12{Q}"),
    "letters": calling("h", f"input:{Q}ab{Q}"),
}
FREE = {"text", "json", "other json"}


def tools(path, **fields):
    if path == MESSAGES:
        return {"tools": [{"name": "f", "input_schema": SCHEMA, **fields}, {"name": "g"}]}
    given = [{"name": "f", "parameters": SCHEMA, **fields}, {"name": "g"}]
    return {"tools": [{"type": "function"} | ({"function": each} if path == CHAT else each) for each in given]}


@pytest.fixture
def allowed(server, tiny, vocabulary):
    """Which of the replies a request's grammar lets through."""
    grammars = Grammars(tiny.tokenizer_file, len(tiny.weights.embedding), tiny.denoising.stop_tokens)
    replies = {name: vocabulary.encode_raw(raw) for name, raw in REPLIES.items()}

    def allowed(path, fields):
        server.model.jobs.clear()
        server.post(path, BODIES[path] | fields)
        if (constraint := server.model.jobs[0].constraint) is None:
            return set(replies)
        return {name for name, each in replies.items() if grammars.matcher(constraint, []).accept(each) == len(each)}

    return allowed


def test_tool_choice_decides_what_may_be_called_and_how_often(allowed):
    only_f = {"type": "function", "name": "f"}
    chats_f = {"type": "function", "function": {"name": "f"}}
    some = {"type": "allowed_tools"}
    for path, choice, expected in [
        (CHAT, "auto", set(REPLIES)),
        (CHAT, "required", {"f", "f twice", "g"}),
        (CHAT, "any", {"f", "f twice", "g"}),
        (CHAT, chats_f, {"f"}),
        (CHAT, some | {"allowed_tools": {"mode": "required", "tools": [chats_f]}}, {"f", "f twice"}),
        (CHAT, some | {"allowed_tools": {"mode": "auto", "tools": [chats_f]}}, {"f", "f twice", *FREE}),
        (RESPONSES, "required", {"f", "f twice", "g"}),
        (RESPONSES, only_f, {"f"}),
        (RESPONSES, some | {"mode": "required", "tools": [only_f]}, {"f", "f twice"}),
        (RESPONSES, some | {"mode": "auto", "tools": [only_f]}, {"f", "f twice", *FREE}),
        (MESSAGES, {"type": "any"}, {"f", "f twice", "g"}),
        (MESSAGES, {"type": "any", "disable_parallel_tool_use": True}, {"f", "g"}),
        (MESSAGES, {"type": "tool", "name": "g"}, {"g"}),
    ]:
        assert allowed(path, tools(path) | {"tool_choice": choice}) == expected, (path, choice)
    for path in (CHAT, RESPONSES):
        assert allowed(path, tools(path) | {"tool_choice": "required", "parallel_tool_calls": False}) == {"f", "g"}


def test_tool_choice_none_leaves_the_tools_out_of_the_prompt(server):
    for path, none in ((CHAT, "none"), (RESPONSES, "none"), (MESSAGES, {"type": "none"})):
        for fields, is_declared in (({}, True), ({"tool_choice": none}, False)):
            server.post(path, BODIES[path] | tools(path) | fields)
            assert ("declaration:f" in server.model.prompt) == is_declared


def test_a_strict_tool_is_held_to_its_schema_and_text_stays_free(allowed):
    for path in BODIES:
        assert allowed(path, tools(path, strict=False)) == set(REPLIES)
        assert allowed(path, tools(path, strict=True)) == {"f", "f twice", "g", *FREE}


def test_a_custom_tool_is_held_to_its_format(allowed):
    for grammar in ({"syntax": "regex", "definition": "[0-9]+"}, {"syntax": "lark", "definition": 'start: "12"'}):
        nested = {"type": "custom", "custom": {"name": "h", "format": {"type": "grammar", "grammar": grammar}}}
        flat = {"type": "custom", "name": "h", "format": {"type": "grammar", **grammar}}
        assert allowed(CHAT, {"tools": [nested]}) == {"digits", *FREE}
        assert allowed(RESPONSES, {"tools": [flat]}) == {"digits", *FREE}


def test_an_answer_is_held_to_its_schema_or_is_a_call(allowed):
    form = {"type": "json_schema", "schema": SCHEMA}
    for path, fields in [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
        (RESPONSES, {"text": {"format": form}}),
        (MESSAGES, {"output_config": {"format": form}}),
        (MESSAGES, {"output_format": form}),
    ]:
        assert allowed(path, fields) == {"json"}
        assert allowed(path, fields | tools(path)) == {"json", "f", "f twice", "g"}
    assert allowed(RESPONSES, {"text": {"format": {"type": "json_object"}}}) == {"json", "other json"}


def test_a_stop_string_cuts_no_json_and_no_forced_call(server):
    as_json = {"response_format": {"type": "json_object"}, "stop": ":"}
    server.model.say(REPLIES["json"], REPLIES["json"], " " + REPLIES["f"])
    chat = server.post(CHAT, BODIES[CHAT] | as_json).json()["choices"][0]["message"]["content"]
    raw = server.post("/v1/completions", {"prompt": "a"} | as_json).json()["choices"][0]["text"]
    forced = server.message(**tools(MESSAGES), tool_choice={"type": "any"}, stop_sequences=[" "])
    assert chat == '{"n": 1}'
    assert raw == '{"n": 1}'
    assert forced.content[-1].input == {"n": 1}


def test_without_parallel_calls_a_response_ends_at_its_first(server):
    for parallel, count in ((True, 2), (False, 1)):
        server.model.say(REPLIES["f twice"])
        assert len(server.respond(**tools(RESPONSES), parallel_tool_calls=parallel).output) == count
