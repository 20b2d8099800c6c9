"""A first visit: whatever the playground and the README suggest, in any order."""

import json
import re
from pathlib import Path
from random import Random
from typing import Any

import pytest

import serve_app
from serve_app import LLM
from serve_app.checkpoints.checkpoint import DEMO_MODEL
from serve_app.demo import lessons
from tests.support.demo import CHAT_TOOLS, SCENE_PATTERN

WEATHER_PROMPT = "What is the weather in Lisbon?"
REPORT = "sunny, 18 C"
# Each prompt's request fields, and a pattern for its answer.
SUGGESTIONS: dict[str, tuple[dict[str, Any], str]] = {
    "Who are you?": ({}, re.escape(lessons.GREETING)),
    lessons.SCENE_PROMPT: ({}, SCENE_PATTERN),
    lessons.PROFILE_PROMPT: ({}, re.escape(lessons.PROFILE)),
    "How do you write?": ({"enable_thinking": True}, re.escape(lessons.STORY)),
    "Repeat: paint it all at once": ({}, "paint it all at once"),
    WEATHER_PROMPT: ({"tools": CHAT_TOOLS}, re.escape(lessons.FORECAST + REPORT)),
}
in_both_decodings = pytest.mark.parametrize("decoding", ["diffusion", "causal"])


@pytest.fixture(scope="module")
def llm():
    with LLM(DEMO_MODEL, kv_cache_gb=0.1) as llm:
        yield llm


def ask(llm, history, prompt, decoding, seed):
    """Checks the answer, which is sampled as it is for a visitor, and returns the conversation so far."""
    fields, pattern = SUGGESTIONS[prompt]
    messages = [*history, {"role": "user", "content": prompt}]
    reply = llm.chat(messages, decoding=decoding, seed=seed, **fields)
    if prompt == WEATHER_PROMPT:
        assert [(call.name, call.arguments) for call in reply.tool_calls] == [("get_weather", {"city": "Lisbon"})]
        messages += [reply.message, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": REPORT}]
        reply = llm.chat(messages, decoding=decoding, seed=seed, **fields)
    assert re.fullmatch(pattern, reply.text), f"{reply.text!r} came after {messages}"
    return [*messages, reply.message]


def test_these_are_the_playgrounds_suggestions():
    script = (Path(serve_app.__file__).parent / "playground/suggestions.js").read_text()
    prompts = [json.loads(quoted) for quoted in re.findall(r'prompt: (".*?")', script)]
    assert sorted(prompts) == sorted(SUGGESTIONS)


@in_both_decodings
@pytest.mark.parametrize("first", SUGGESTIONS)
def test_every_suggestion_works_after_this_one(llm, first, decoding):
    history = ask(llm, [], first, decoding, seed=0)
    for seed, second in enumerate(SUGGESTIONS):
        ask(llm, history, second, decoding, seed)


@in_both_decodings
@pytest.mark.parametrize("seed", range(2))
def test_all_the_suggestions_work_in_one_conversation(llm, seed, decoding):
    history = []
    for prompt in Random(seed).sample(list(SUGGESTIONS), len(SUGGESTIONS)):
        history = ask(llm, history, prompt, decoding, seed)


@pytest.mark.parametrize("seed", range(12))
def test_the_readmes_tour(llm, seed):
    history = ask(llm, [], lessons.SCENE_PROMPT, "diffusion", seed)
    ask(llm, history, lessons.PROFILE_PROMPT, "causal", seed)


@in_both_decodings
def test_scenes_are_grammatical_and_varied(llm, decoding):
    scenes = [llm.chat(lessons.SCENE_PROMPT, decoding=decoding, seed=seed).text for seed in range(25)]
    assert [scene for scene in scenes if not re.fullmatch(SCENE_PATTERN, scene)] == []
    assert len(set(scenes)) >= 20
