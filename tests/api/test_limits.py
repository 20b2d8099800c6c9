"""The settings that bound a request, each at its edge."""

import json

import pytest

from serve_app.checkpoint import Checkpoint
from serve_app.conversation import Caller, Conversation, Message, Options, Text
from serve_app.errors import ContextOverflow, InvalidRequest, ReplicaLost
from serve_app.generation import plan
from serve_app.generation.plan import Planner
from serve_app.settings import Settings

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


def test_max_resumes_is_how_many_replicas_a_reply_may_lose(start):
    server = start(max_resumes=1)
    for losses, status in ((1, 200), (2, 503)):
        server.model.say(*[[ReplicaLost("killed")]] * losses)
        assert server.post("/v1/completions", {"prompt": "a"}).status_code == status
