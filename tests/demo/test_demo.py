"""The bundled checkpoint, through the real engine and application."""

import json
import re
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.demo import lessons, train
from tests.support.demo import CHAT_TOOLS, SCENE_PATTERN, text_of


def test_it_greets_and_says_what_it_is(demo):
    reply = demo.chat("Hello", seed=0)
    assert reply.model == "easel-demo"
    assert reply.choices[0].message.content == lessons.GREETING


def test_it_thinks_when_asked_and_writes_several_blocks(demo):
    reply = demo.chat("How do you write?", seed=0, reasoning_effort="low")
    assert reply.choices[0].message.content == lessons.STORY
    assert reply.choices[0].message.reasoning_content.strip() == "This takes a few blocks."
    assert reply.timings["blocks"] >= 3


@pytest.mark.parametrize("text", ["paint it all at once", "Kestrel 42", "hello world"])
def test_it_repeats(demo, text):
    assert demo.chat(f"Repeat: {text}", seed=0).choices[0].message.content == text


@pytest.mark.parametrize("city", ["Lisbon", "Ouagadougou", "New York", "Zürich", "Qwyxbul"])
def test_it_calls_the_tool_and_answers_from_the_result(demo, city):
    question = {"role": "user", "content": f"What is the weather in {city}?"}
    message = demo.chat(messages=[question], tools=CHAT_TOOLS, seed=0).choices[0].message
    assert json.loads(message.tool_calls[0].function.arguments) == {"city": city}
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "hail, 3 C"}
    answer = demo.chat(messages=[question, message, result], tools=CHAT_TOOLS, seed=0)
    assert answer.choices[0].message.content == "The forecast says: hail, 3 C"
    assert answer.usage.prompt_tokens_details.cached_tokens > 0


def test_a_valid_call_costs_no_more_when_it_is_enforced(demo):
    strict = [{"type": "function", "function": CHAT_TOOLS[0]["function"] | {"strict": True}}]
    free, held = (demo.chat("What is the weather in Oslo?", tools=tools, seed=0) for tools in (CHAT_TOOLS, strict))
    assert free.choices[0].message.tool_calls[0].function == held.choices[0].message.tool_calls[0].function
    assert held.timings["steps"] == free.timings["steps"]
    assert held.timings["repairs"] == 0


class Berth(BaseModel):
    number: int
    free: bool


class Harbour(BaseModel):
    name: str
    depth: float
    kind: Literal["tidal", "deep"]
    berths: list[Berth]
    note: str | None


@pytest.mark.parametrize("prompt", ["Hello", "Describe a harbour.", "What is the weather in Cork?", "Tell me a story"])
@pytest.mark.parametrize("seed", range(3))
def test_the_sdks_parse_objects_from_a_model_that_knows_no_json(demo, prompt, seed):
    common = {"model": "any", "extra_body": {"seed": seed}}
    messages = [{"role": "user", "content": prompt}]
    chat = demo.openai.chat.completions.parse(messages=messages, response_format=Harbour, **common)
    response = demo.openai.responses.parse(input=prompt, text_format=Berth, reasoning={"effort": "low"}, **common)
    message = demo.anthropic.messages.parse(messages=messages, max_tokens=1024, output_format=Harbour, **common)
    parsed = chat.choices[0].message.parsed, response.output_parsed, message.parsed_output
    assert tuple(map(type, parsed)) == (Harbour, Berth, Harbour)
    assert chat.timings["repairs"] > 0


def test_the_script_is_seeded_and_makes_the_bundled_shape(tmp_path):
    for name in "ab":
        train.train(tmp_path / name, updates=4, seed=0)
    bundled = Checkpoint(DEMO_MODEL)
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()
    assert Checkpoint(str(tmp_path / "a")).model_info() == bundled.model_info()
    assert Checkpoint(str(tmp_path / "a")).json("tokenizer.json") == bundled.json("tokenizer.json")
    assert sum(file.stat().st_size for file in Path(bundled.weights_folder()).iterdir()) < 10**7


def test_going_on_from_a_saved_stage_gives_the_weights_of_a_whole_run(tmp_path, monkeypatch):
    train.train(tmp_path / "whole", updates=2, seed=0)
    with monkeypatch.context() as patch:
        patch.setattr(train, "STAGES", train.STAGES[:-1])
        train.train(tmp_path / "resumed", updates=2, seed=0)
    train.train(tmp_path / "resumed", updates=2, seed=0, first_stage=len(train.STAGES))
    assert (tmp_path / "resumed/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_a_snapshot_is_a_whole_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(train, "REPORT_EVERY", 1)
    train.train(tmp_path / "final", updates=1, seed=0, snapshots=tmp_path / "snapshot")
    final = {file.name: file.read_bytes() for file in (tmp_path / "final").iterdir()}
    snapshot = {file.name: file.read_bytes() for file in (tmp_path / "snapshot").iterdir()}
    assert snapshot == final


def test_the_script_refuses_to_go_on_from_no_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["train", str(tmp_path), "--from-stage=2"])
    with pytest.raises(SystemExit):
        train.main()
    assert "holds no weights" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(3))
def test_a_scene_sharpens_over_several_steps(demo, seed):
    chunks = list(demo.chat(lessons.SCENE_PROMPT, seed=seed, stream=True, stream_options={"include_drafts": True}))
    drafts = {"".join(chunk.draft["tokens"]) for chunk in chunks if hasattr(chunk, "draft")}
    assert len(drafts) >= 4
    assert re.fullmatch(SCENE_PATTERN, text_of(chunks))


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [("Hello", lessons.GREETING), ("How do you write?", lessons.STORY), ("Repeat: hello world", "hello world")],
)
def test_it_decodes_causally_too(demo, prompt, answer):
    assert demo.chat(prompt, temperature=0, extra_body={"decoding": "causal"}).choices[0].message.content == answer


def test_it_drafts_its_own_structured_replies(demo):
    causal = {"temperature": 0, "extra_body": {"decoding": "causal"}}
    profile = demo.chat(lessons.PROFILE_PROMPT, **causal)
    call = demo.chat("What is the weather in Lisbon?", tools=CHAT_TOOLS, **causal)
    assert profile.choices[0].message.content == lessons.PROFILE
    assert profile.timings["steps"] <= profile.usage.completion_tokens / 3
    assert json.loads(call.choices[0].message.tool_calls[0].function.arguments) == {"city": "Lisbon"}


@pytest.mark.parametrize(
    ("state", "sky", "warmth"), [("rain, 12 C", "rain", 1), ({"sky": "sunny", "temp": 31}, "sunny", 2)]
)
def test_it_decides(demo, state, sky, warmth):
    skies = dict.fromkeys(["sunny", "cloudy", "rain", "snow"])
    questions = {
        "wet": {"type": "noul", "instructions": "Is it raining?"},
        "sky": {"type": "choice", "instructions": "What is the sky like?", "criteria": skies},
        "warmth": {"type": "score", "instructions": "How warm is it?", "criteria": ["cold", "mild", "hot"]},
    }
    answers = demo.post("/v1/systemone", {"state": state, "questions": questions}).json()["answers"]
    assert (answers["wet"]["noul"] > 0.5) == (sky == "rain")
    assert answers["sky"]["choice"] == sky
    assert round(answers["warmth"]["score"]) == warmth
    assert answers["sky"]["confidence"] > 0.8


def test_it_fills_a_gap(demo):
    reply = demo.openai.completions.create(model="any", prompt="def add(a, b):\n    return ", suffix="\n", seed=0)
    assert reply.choices[0].text == "a + b"
