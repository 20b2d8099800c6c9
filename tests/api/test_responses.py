"""Responses, as OpenAI's SDK sees it."""

import json
import sqlite3

import openai
import pytest

from serve_app.errors import GenerationFailed
from tests.support.cases import FOLDER
from tests.support.scripts import Q, call, calling
from tests.support.serving import frames

TIDES = {"type": "function", "name": "tides", "parameters": {"type": "object"}}
TOOLS = [
    TIDES,
    {"type": "namespace", "name": "mcp__port", "description": "Harbour tools.", "tools": [TIDES | {"name": "berth"}]},
    {"type": "custom", "name": "patch"},
]
THINK = {"effort": "medium"}
FULL_TURN = (
    "<|channel>thought\nLook.<channel|>Checking." + call("mcp__port.berth", "n:1") + calling("patch", f"input:{Q}+x{Q}")
)


def kinds(events):
    return [event.type.removeprefix("response.") for event in events]


def test_the_whole_lifecycle(server):
    server.model.block_size = 999
    server.model.say(FULL_TURN)
    events = list(server.respond(tools=TOOLS, reasoning=THINK, stream=True, metadata={"k": "v"}))

    def item(text, part="content_part"):
        inner = [f"{text}.delta", f"{text}.done"]
        return [
            "output_item.added",
            *([f"{part}.added", *inner, f"{part}.done"] if part else inner),
            "output_item.done",
        ]

    assert kinds(events) == [
        *["created", "in_progress", *item("reasoning_text"), *item("output_text")],
        *[*item("function_call_arguments", None), *item("custom_tool_call_input", None), "completed"],
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert [event.item for event in events if event.type.endswith("item.done")] == response.output
    assert all(event.item_id == response.output[event.output_index].id for event in events if hasattr(event, "item_id"))
    thought, _, function, custom = response.output
    assert thought.content[0].text == "Look."
    assert response.output_text == "Checking."
    assert custom.input == "+x"
    assert function.namespace == "mcp__port"
    assert function.name == "berth"
    assert json.loads(function.arguments) == {"n": 1}
    assert response.metadata == {"k": "v"}
    assert response.tools[0].strict is False
    assert response.usage.output_tokens_details.reasoning_tokens > 0
    assert server.openai.responses.retrieve(response.id) == response
    assert server.model.jobs[0].constraint is None


def test_the_sdks_stream_helper_follows_a_summary(server):
    server.model.say("<|channel>thought\nLook.<channel|>Yes.<turn|>")
    with server.openai.responses.stream(model="any", input="Hi", reasoning={"summary": "auto"}) as stream:
        assert "reasoning_summary_text.delta" in kinds(stream)
        assert stream.get_final_response().output[0].summary[0].text == "Look."


@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_replayed_items_rebuild_the_turn(server, kept):
    server.model.say(FULL_TURN)
    first = server.respond(tools=TOOLS, reasoning=THINK, include=["reasoning.encrypted_content"])
    prompt = server.model.prompt
    items = [item.to_dict() for item in first.output]
    items[0] = {"type": "reasoning", "summary": [], kept: items[0][kept]}
    outputs = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"} for item in items[2:]]
    replayed = [{key: value for key, value in item.items() if key not in ("id", "status")} for item in items]
    server.respond([{"role": "user", "content": "Hi"}, *replayed, *outputs], tools=TOOLS, reasoning=THINK)
    assert server.model.prompt.startswith(prompt + FULL_TURN.replace("Look.", "Look.\n") + "response:mcp__port.berth")


def test_tools_declared_in_the_input_can_be_called(server):
    server.model.say(calling("berth"))
    items = [{"type": "additional_tools", "role": "developer", "tools": TOOLS}, {"role": "user", "content": "Hi"}]
    response = server.respond(items)
    assert response.output[0].namespace == "mcp__port"
    assert "Harbour tools." in server.model.prompt
    assert len(server.openai.responses.input_items.list(response.id).data) == 2


def test_incomplete_and_failed(server):
    server.model.say("Too long<turn|>", ["Some ", GenerationFailed("NaN")])
    cut = list(server.respond(max_output_tokens=3, stream=True))[-1]
    assert cut.type == "response.incomplete"
    assert cut.response.incomplete_details.reason == "max_output_tokens"
    assert cut.response.output[0].status == "incomplete"
    assert cut.response.output_text == "Too"
    events = frames(server.post("/v1/responses", {"input": "Hi", "stream": True}))
    assert events[-1]["type"] == "response.failed"
    assert events[-1]["response"]["error"]["message"] == "NaN"
    assert events[-1]["sequence_number"] == len(events) - 1


def test_a_chain_of_stored_responses_outlives_its_beginning_and_the_server(start):
    server = start()
    server.model.say("One.<turn|>", calling("tides"))
    first = server.respond("A", instructions="Be brief.")
    second = server.respond("B", previous_response_id=first.id, tools=[TIDES])
    server.openai.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        server.openai.responses.retrieve(first.id)

    again = start()
    output = {"type": "function_call_output", "call_id": second.output[0].call_id, "output": "4 m"}
    third = again.respond([output], previous_response_id=second.id)
    assert again.model.prompt.startswith("<bos><|turn>user\nA<turn|>\n<|turn>model\nOne.<turn|>\n<|turn>user\nB")
    assert again.model.prompt.endswith(f"4 m{Q}}}<tool_response|>")
    listed = list(again.openai.responses.input_items.list(third.id, limit=2, order="asc"))
    assert [item.type for item in listed] == ["message"] * 3 + ["function_call", "function_call_output"]
    assert again.openai.responses.input_items.list(third.id).data == listed[::-1]


def test_an_item_can_be_referred_to(server):
    item = server.respond().output[0]
    for reference in ({"type": "item_reference", "id": item.id}, {"id": item.id}):
        later = server.respond([{"role": "user", "content": "Hi"}, reference, {"role": "user", "content": "More"}])
        server.openai.responses.delete(later.id)
        assert "<|turn>model\nFine.<turn|>" in server.model.prompt


def test_store_false_keeps_nothing(server):
    assert server.http.get(f"/v1/responses/{server.respond(store=False).id}").status_code == 404


def test_a_store_of_format_1_opens(start, tmp_path):
    with sqlite3.connect(tmp_path / "responses.db") as database:
        database.executescript((FOLDER / "responses-v1.sql").read_text())
        (key,) = database.execute("SELECT key FROM entries WHERE key LIKE ':response:%'").fetchone()
    server = start()
    stored = server.openai.responses.retrieve(key.rpartition(":")[2])
    assert stored.output_text == "Checking."
    reference = {"type": "item_reference", "id": stored.output[1].id}
    server.respond([reference], previous_response_id=stored.id, reasoning=THINK)
    assert "<|turn>user\nHi<turn|>\n<|turn>model\n<|channel>thought\nLook.\n<channel|>Checking." in server.model.prompt


def test_a_store_that_is_down_fails_only_what_needs_it(start, tmp_path):
    (tmp_path / "responses.db").write_text("not a database, by a long way")
    server = start()
    assert server.respond(store=False).output_text == "Fine."
    assert server.chat().choices[0].message.content == "Fine."
    whole = server.post("/v1/responses", {"input": "Hi"})
    assert whole.status_code == 503
    assert str(tmp_path) not in whole.text
    assert kinds(server.respond(stream=True))[-2:] == ["output_item.done", "failed"]


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(start):
    server = start(max_context_length=200)
    fields = {"input": [{"role": "user", "content": f"{n} {'x' * 30}"} for n in range(9)], "instructions": "Be brief."}
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        server.respond(**fields)
    response = server.respond(truncation="auto", **fields)
    assert [f"user\n{n} " in server.model.prompt for n in range(9)] == [False] * 6 + [True] * 3
    assert "Be brief." in server.model.prompt
    counted = server.openai.responses.input_tokens.count(truncation="auto", **fields)
    assert counted.input_tokens == response.usage.input_tokens


def test_logprobs(server):
    part = server.respond(include=["message.output_text.logprobs"], top_logprobs=1).output[0].content[0]
    assert "".join(each.token for each in part.logprobs) == "Fine."


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"previous_response_id": "resp_none"}, "Previous response with id"),
        ({"input": [{"id": "msg_none"}]}, "msg_none"),
        ({"input": [{"type": "function_call_output", "call_id": "c9", "output": ""}]}, "c9"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "not sent inline"),
        ({"input": []}, "input"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
    ],
)
def test_refusals(server, fields, named):
    response = server.post("/v1/responses", {"input": "Hi", "stream": True} | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
