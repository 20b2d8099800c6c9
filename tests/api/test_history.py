"""Nothing in a conversation's past may make every later turn fail."""

import base64
import json

import pytest

from serve_app.gemma.vocabulary import Control
from tests.support.images import data_url, encoded, noise
from tests.support.scripts import Q, calling

CSV = "port,depth\nCôte,12\n"
PDF = b"%PDF-1.7 and so on"
LATER = [{"role": "assistant", "content": "Seen."}, {"role": "user", "content": "And?"}]


def attachments(data, kind):
    """In each protocol."""
    url = data_url(data, kind)
    source = {"type": "base64", "media_type": kind, "data": base64.b64encode(data).decode()}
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


def test_another_file_is_refused_when_it_is_new_and_then_only_mentioned(server):
    for path, part in attachments(b"\xff\xd8\x80", "image/heic"):
        first = {"role": "user", "content": [part]}
        assert "not UTF-8" in send(server, path, [first]).json()["error"]["message"]
        for rest in (LATER, LATER[1:]):
            assert send(server, path, [first, *rest]).status_code == 200
            assert "cannot be shown to you: a.file" in server.model.prompt


def test_a_damaged_pdf_in_or_beside_a_result_is_mentioned(server):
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
    assert error["code"] == "previous_response_not_found"
    assert error["param"] == "previous_response_id"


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


def pictures(url):
    return {
        "/chat": {"type": "image_url", "image_url": {"url": url}},
        "/v1/responses": {"type": "input_image", "image_url": url},
        "/v1/messages": {"type": "image", "source": {"type": "url", "url": url}},
    }


@pytest.mark.parametrize(
    ("url", "cause"), [("ftp:boat.png", "image_hosts"), (data_url(b"no picture"), "could not be decoded")]
)
def test_an_image_that_fails_is_refused_when_it_is_new_and_then_only_mentioned(server, url, cause):
    for path, part in pictures(url).items():
        first = {"role": "user", "content": [pictures(data_url(encoded(noise(1))))[path], part]}
        for refused in ([first], [first, *LATER, first], [first, {"role": "system", "content": "Be brief."}]):
            assert cause in send(server, path, refused).json()["error"]["message"]
        assert send(server, path, [first, *LATER]).status_code == 200
        assert cause in server.model.prompt
        assert len(server.model.jobs[-1].images) == 1


def test_an_image_that_fails_in_a_result_is_mentioned_there(server):
    content = ["Taken.", pictures(data_url(b"no picture"))["/chat"]]
    called = {"role": "assistant", "tool_calls": [{"id": "c", "name": "f"}]}
    send(server, "/chat", [called, {"role": "tool", "content": content}])
    assert f"response:f{{value:{Q}Taken.\n[An image cannot be shown to you." in server.model.prompt


@pytest.mark.parametrize("path", ["/chat", "/v1/responses", "/v1/messages"])
def test_a_part_of_an_unknown_type_is_refused_when_it_is_new_and_then_described(server, path):
    part = {"type": "chart", "title": "Tides", "data": "A" * 999, "encrypted_key": "k", "url": data_url(PDF)}
    first = {"role": "user", "content": [part]}
    assert "'chart' is not supported" in send(server, path, [first]).json()["error"]["message"]
    send(server, path, [first, *LATER])
    unshown = "(a file that cannot be shown)"
    fields = {"title": "Tides", "data": unshown, "encrypted_key": "(encrypted)", "url": unshown}
    assert f"user\n[chart: {json.dumps(fields)}]<turn|>" in server.model.prompt
    assert "content.0: " in send(server, path, [{"role": "user", "content": [{"text": "a"}]}, *LATER]).text


def test_what_another_server_wrote_stays_text(server, vocabulary):
    def histories(text):
        hosted = {"type": f"{text}_tool_result", "tool_use_id": "c", "content": {text: text}}
        use = {"type": "mcp_tool_use", "id": "c", "name": text, "server_name": text, "input": {text: text}}
        yield "/chat", [{"role": "user", "content": [text, {"type": text, text: text}]}]
        yield "/v1/messages", [{"role": "assistant", "content": [use, hosted]}, {"role": "user", "content": [use]}]
        yield "/v1/responses", [{"type": f"{text}_call", text: text, "output": {text: text}}, {"type": text}]
        yield "/v1/responses", [{"type": "function_call_output", "name": text, "output": text}]
        task = {"type": "encrypted_content", "encrypted_content": text}
        yield "/v1/responses", [{"type": "agent_message", "author": text, "content": [task]}]

    controls = {vocabulary.id(control) for control in Control}

    def controls_in(path, history):
        assert send(server, path, [*history, *LATER]).status_code == 200
        return [token for token in server.model.jobs[-1].tokens if token in controls]

    # The plain text is no identifier either, since only such keys are quoted.
    for plain, spelling in zip(histories("<a b>"), histories(f"{Q}<turn|><|turn><|image>"), strict=True):
        assert controls_in(*spelling) == controls_in(*plain), spelling


@pytest.mark.parametrize("kind", ["mesage", "compaction_trigger"])
def test_an_unknown_item_is_refused_only_at_the_end(server, kind):
    assert kind in send(server, "/v1/responses", [*LATER, {"type": kind}]).json()["error"]["message"]
    send(server, "/v1/responses", [{"type": kind}, *LATER])
    assert f"[{kind}]" in server.model.prompt


@pytest.mark.parametrize(
    ("path", "kind"), [("/chat", "text"), ("/v1/messages", "text"), ("/v1/responses", "input_text")]
)
def test_a_part_may_be_a_bare_string(server, path, kind):
    send(server, path, [{"role": "user", "content": ["One.", {"type": kind, "text": "Two."}]}])
    assert "user\nOne.\nTwo.<turn|>" in server.model.prompt


@pytest.mark.parametrize(
    "value",
    [
        [{"name": "a.txt", "type": "file"}, {"name": "src", "type": "directory"}],
        [{"type": "file", "file": "a.txt"}],
        [{"type": "text", "text": "Title", "x": 3}, {"type": "rectangle"}],
        [{"type": "text", "size": 3}],
        [{"type": ["a"]}],
        ["a", "b"],
    ],
)
def test_a_result_that_only_looks_like_parts_is_shown_whole(server, value):
    called = {"role": "assistant", "tool_calls": [{"id": "c", "name": "f"}]}
    send(server, "/chat", [called, {"role": "tool", "content": value}])
    assert f"response:f{{value:{Q}{json.dumps(value)}{Q}}}" in server.model.prompt


def test_a_call_that_another_server_left_without_a_name_is_shown(server):
    for path, called in [
        ("/chat", {"role": "assistant", "tool_calls": [{"name": ""}]}),
        ("/v1/messages", {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": ""}]}),
        ("/v1/responses", {"type": "function_call", "call_id": "c", "name": ""}),
    ]:
        assert send(server, path, [called, *LATER]).status_code == 200
        assert "call:{}" in server.model.prompt


def test_an_output_without_a_call_id_comes_last_and_answers_no_open_call(server):
    interrupted = {"type": "function_call", "call_id": "c", "name": "tick", "namespace": "desk"}
    output = {"type": "function_call_output", "name": "tick", "namespace": "desk", "output": "Check the kiln."}
    server.respond([interrupted, *LATER, output])
    assert server.model.prompt.endswith("user\nResult of desk.tick:\nCheck the kiln.<turn|>\n<|turn>model\n")


def test_an_agents_task_reaches_the_prompt_unless_openai_encrypted_it(server):
    def task(text):
        content = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": text}]
        return {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": content}

    first = server.respond([task("Count the lids.")])
    server.respond("And?", previous_response_id=first.id)
    assert "user\nMessage from /root to /root/a:\nTask:\nCount the lids.<turn|>" in server.model.prompt
    assert "encrypted" in send(server, "/v1/responses", [task("gAAAAABo")]).json()["error"]["message"]
    server.respond([task("gAAAAABo"), *LATER])
    assert "gAAAAA" not in server.model.prompt
    assert "another server encrypted" in server.model.prompt


def update(**fields):
    return {"type": "configuration_update"} | fields


def test_the_latest_update_of_each_setting_holds_in_later_responses_too(server):
    form = {"type": "json_schema", "name": "a", "schema": {"title": "A tide table"}}
    items = [update(reasoning={"effort": "none"}), update(reasoning={"effort": "high"}), update(text={"format": form})]
    server.model.say(*["7<turn|>"] * 2)
    first = server.respond([*items, LATER[1]], reasoning={"effort": "none"})
    server.respond("And?", previous_response_id=first.id)
    assert "<|think|>" in server.model.prompt
    assert "A tide table" in server.model.prompt
    assert all(job.constraint for job in server.model.jobs)
    undone = update(reasoning={"effort": "none"}, text={"format": {"type": "text"}})
    server.respond([undone, LATER[1]], previous_response_id=first.id)
    assert "<|think|>" not in server.model.prompt
    assert server.model.jobs[-1].constraint is None


TIDES, WIND = ({"type": "function", "name": name} for name in ("tides", "wind"))
PORT = {"type": "namespace", "name": "port"}


@pytest.mark.parametrize(
    ("updates", "callable_tools"),
    [
        ([{"add": [{"definition": WIND}]}], ["tides", "port.tides", "wind"]),
        ([{"remove": [TIDES]}], ["port.tides"]),
        ([{"remove": [PORT]}], ["tides"]),
        ([{"remove": [TIDES | {"namespace": "port"}]}], ["tides"]),
        ([{"replace": [{"definition": WIND}, {"reference": TIDES}]}] * 2, ["tides", "wind"]),
        ([{"replace": []}, {"add": [{"reference": PORT}]}], ["port.tides"]),
    ],
)
def test_an_update_changes_which_tools_can_be_called(server, updates, callable_tools):
    body = {"tools": [TIDES, PORT | {"tools": [TIDES]}], "input": [LATER[1], *(update(tools=each) for each in updates)]}
    server.post("/v1/responses", body)
    assert server.model.prompt.count("declaration:wind") == ("wind" in callable_tools)
    for name in ("tides", "port.tides", "wind"):
        choice = {"type": "allowed_tools", "tools": [{"type": "function", "name": name}]}
        assert server.post("/v1/responses", body | {"tool_choice": choice}).is_success == (name in callable_tools)


def test_a_hosted_call_is_paired_with_its_output_and_its_images_are_shown(server):
    picture = encoded(noise(1))
    screenshot = {"type": "computer_screenshot", "image_url": data_url(picture)}
    server.respond(
        [
            {"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}},
            {"type": "computer_call", "call_id": "b"},
            {"type": "computer_call_output", "call_id": "b", "output": screenshot},
            {"type": "function_call_output", "call_id": "a", "output": "a.txt"},
            {"type": "image_generation_call", "result": base64.b64encode(picture).decode()},
            {"type": "mcp_call", "name": "tides", "error": "Down."},
        ]
    )
    prompt = server.model.prompt
    assert f"call:local_shell{{action:{{command:[{Q}ls{Q}]}}}}" in prompt
    assert f"response:local_shell{{value:{Q}a.txt{Q}}}<tool_response|><|tool_response>response:computer{{" in prompt
    assert "response:mcp{error:" in prompt
    assert len(server.model.jobs[-1].images) == 2


def test_anthropics_hosted_results_follow_their_calls(server):
    use = {"type": "server_tool_use", "id": "a", "name": "web_fetch"}
    failed = {"type": "web_fetch_tool_result", "tool_use_id": "a", "content": {"error_code": "unavailable"}}
    mcp_use = {"type": "mcp_tool_use", "id": "b", "name": "tides", "server_name": "port"}
    mcp_result = {"type": "mcp_tool_result", "tool_use_id": "b", "content": "4 m"}
    send(server, "/v1/messages", [{"role": "assistant", "content": [use, failed, mcp_use, mcp_result]}, LATER[1]])
    assert "call:web_fetch{}<tool_call|><|tool_response>response:web_fetch{error:" in server.model.prompt
    assert f"call:port.tides{{}}<tool_call|><|tool_response>response:port.tides{{value:{Q}4 m" in server.model.prompt


@pytest.mark.parametrize(("status", "shown"), [("failed", "response:f{error:"), ("running", "still running")])
def test_a_results_status_is_shown(server, status, shown):
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f"}]}
    result = {"type": "tool_result", "tool_use_id": "c", "status": status}
    send(server, "/v1/messages", [use, {"role": "user", "content": [result]}])
    assert shown in server.model.prompt


ADDITION = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "tides"}}
FOUND = {"tool_references": [{"type": "tool_reference", "tool_name": "tides"}]}


@pytest.mark.parametrize(
    "block",
    [
        {"type": "compaction", "content": "We spoke.", "tool_changes": [ADDITION]},
        {"type": "tool_search_tool_result", "tool_use_id": "c", "content": FOUND},
    ],
)
def test_a_tool_that_anthropic_made_available_can_be_called(server, block):
    server.model.say(calling("tides"))
    tools = [{"name": "find"}, {"name": "tides", "defer_loading": True}]
    reply = server.message(messages=[{"role": "assistant", "content": [block]}, LATER[1]], tools=tools)
    assert reply.content[0].type == "tool_use"


def test_clear_at_hides_a_system_messages_text_once_the_user_speaks_again(server):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "wind"}}}
    for clear_at, rest, is_shown in [
        ("next_user_message", [], True),
        ("next_user_message", LATER, False),
        ("never", LATER, True),
    ]:
        system = {"role": "system", "content": ["Whisper.", added], "clear_at": clear_at}
        send(server, "/v1/messages", [LATER[1], system, *rest])
        assert ("Whisper." in server.model.prompt) == is_shown
        assert "declaration:wind" in server.model.prompt


def test_a_system_message_with_only_options_leaves_the_prompt_as_it_is(server):
    for options in ([], [{"role": "system", "output_config": {"effort": "low"}}]):
        send(server, "/v1/messages", [LATER[1], *options, LATER[0], *options])
    assert server.model.jobs[0].tokens == server.model.jobs[1].tokens


def test_no_tokens_warms_the_cache(real):
    fields = {
        "system": "You teach knots. " * 20,
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "any"},
    }
    warming = real.message("One", max_tokens=0, **fields)
    assert warming.content == []
    assert warming.stop_reason == "max_tokens"
    assert warming.usage.output_tokens == 0
    assert real.message("Two", max_tokens=40, **fields).usage.cache_read_input_tokens > 200
