"""The settings that bound a request, each at its edge."""

import json

import pytest

from serve_app.api.http import body as bodies
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.conversation import Caller, Conversation, Message, Options, Text
from serve_app.errors import ContextOverflow, InvalidRequest, ReplicaLost
from serve_app.generation import plan
from serve_app.generation.plan import Planner
from serve_app.settings.schema import Settings

HI = Message("user", [Text("Hi")])


async def test_max_context_length_bounds_prompt_and_reply_together_and_cannot_raise_the_checkpoints(tiny_folder):
    for setting, context in ((50, 50), (9999, 4096)):
        planner = Planner(Checkpoint(str(tiny_folder)), Settings(max_context_length=setting))
        fitting = await planner.plan_raw([40] * (context - 1), False, Conversation([]), Options(9), Caller())
        assert fitting.job.max_tokens == 1
        with pytest.raises(ContextOverflow):
            await planner.plan_raw([40] * context, False, Conversation([]), Options(9), Caller())


@pytest.mark.parametrize(("checkpoints", "setting", "limit"), [(256, None, 32_768), (99, None, 99), (99, 7, 7)])
async def test_the_default_limit_is_the_settings_or_a_checkpoints_own(
    tiny_folder, tmp_path, checkpoints, setting, limit
):
    config, generation = (
        json.loads((tiny_folder / name).read_text()) for name in ("config.json", "generation_config.json")
    )
    config["text_config"]["max_position_embeddings"] = 2**16
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").write_text(json.dumps(generation | {"max_new_tokens": checkpoints}))
    planner = Planner(Checkpoint(str(tiny_folder), str(tmp_path)), Settings(default_max_completion_tokens=setting))
    assert (await planner.plan(Conversation([HI]), Options(), Caller())).job.max_tokens == limit


async def test_a_conversation_may_have_exactly_the_most_messages(tiny_folder, monkeypatch):
    monkeypatch.setattr(plan, "MAX_MESSAGES", 3)
    planner = Planner(Checkpoint(str(tiny_folder)), Settings())
    await planner.plan(Conversation([HI] * 3), Options(), Caller())
    with pytest.raises(InvalidRequest, match="at most 3 messages"):
        await planner.plan(Conversation([HI] * 4), Options(), Caller())


MANY = [7] * 10_001
ADDED = {"type": "tool_addition", "tool": {"type": "tool_definition"}}


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        *((path, {"tools": MANY}, "1,024 tools") for path in ("/chat", "/tokenize", "/v1/messages", "/v1/responses")),
        ("/chat", {"tool_choice": {"allowed_tools": {"tools": MANY}}}, "1,024 tools"),
        ("/v1/messages", {"messages": [{"content": [ADDED] * 10_001}]}, "1,024 tools"),
        ("/v1/responses", {"tools": [{"tools": [7] * 100}] * 100}, "1,024 tools"),
        ("/v1/responses", {"input": [{"tools": MANY}]}, "1,024 tools"),
        ("/v1/responses", {"input": [{"tools": {"add": [{"definition": {"tools": MANY}}]}}]}, "1,024 tools"),
        ("/v1/messages", {"messages": MANY * 2}, "20,000 messages"),
        ("/chat", {"messages": [{"tool_calls": MANY}] * 20}, "200,000 parts"),
        ("/chat", {"messages": [{"content": [{"reasoning": MANY * 20}]}]}, "200,000 parts"),
        ("/chat", {"tools": [{"function": {"input_examples": MANY * 20}}]}, "200,000 parts"),
        ("/chat", {"prediction": {"content": MANY * 20}}, "200,000 parts"),
        ("/v1/messages", {"messages": [{"content": [{"content": MANY * 20}]}]}, "200,000 parts"),
        ("/v1/responses", {"input": [{"output": MANY * 20}]}, "200,000 parts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_long_lists_are_counted_before_any_entry_is_validated(server, monkeypatch, path, body, limit):
    monkeypatch.setattr(bodies, "validate", None)
    assert limit in server.post(path, body).json()["error"]["message"]


def test_a_reference_to_a_namespace_counts_as_its_tools(server):
    namespace = {"type": "namespace", "name": "port"}
    tools = [namespace | {"tools": [{"type": "function", "name": f"f{number}"} for number in range(1000)]}]
    update = {"type": "configuration_update", "tools": {"remove": [namespace] * 201}}
    error = server.post("/v1/responses", {"tools": tools, "input": [update]}).json()["error"]
    assert "at most 200,000 tools in all" in error["message"]


def test_deferred_tools_may_be_more_than_those_that_a_prompt_can_declare(server):
    deferred = [{"name": f"f{number}", "defer_loading": True} for number in range(2000)]
    assert server.message(tools=[{"name": "find"}, *deferred]).content[0].text == "Fine."


def test_max_resumes_is_how_many_replicas_a_reply_may_lose(start):
    server = start(max_resumes=1)
    for losses, status in ((1, 200), (2, 503)):
        server.model.say(*[[ReplicaLost("killed")]] * losses)
        assert server.post("/v1/completions", {"prompt": "a"}).status_code == status
