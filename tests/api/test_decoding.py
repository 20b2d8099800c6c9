"""Choosing a decoding, and the request fields of each."""

import json
from contextlib import aclosing

import pytest

from serve_app.errors import ReplicaLost
from serve_app.generation.model_names import split_model_name
from serve_app.jobs import DRAFT_SOURCES, Block, SamplingParams, SeedCanvas
from tests.support import adapters
from tests.support.checkpoints import CANVAS
from tests.support.driving import causal_job
from tests.support.serving import eventually, frames, serving

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 24, "seed": 1}
CAUSAL = HI | {"decoding": "causal"}
PREDICTED = {"prediction": {"type": "content", "content": "Fine."}}
SEEDED = {"diffusion_seed_canvas": list(range(100, 100 + CANVAS))}


def text_of(server, body):
    return server.post("/chat", body).json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("setting", "fields", "decoding"),
    [
        (None, {}, "diffusion"),
        (None, {"decoding": "Causal"}, "causal"),
        (None, {"model": "claude-opus:CAUSAL"}, "causal"),
        (None, {"model": "causal"}, "diffusion"),
        (None, {"model": "gemma:causal", "decoding": "diffusion"}, "diffusion"),
        (None, PREDICTED, "causal"),
        (None, PREDICTED | {"decoding": "diffusion"}, "diffusion"),
        (None, {"prediction": "Fine."}, "causal"),
        ("diffusion", PREDICTED, "diffusion"),
        ("causal", {}, "causal"),
        ("causal", {"model": "gemma:diffusion"}, "diffusion"),
        ("causal", {"vllm_xargs": SEEDED}, "diffusion"),
    ],
)
def test_the_field_comes_before_the_name_the_setting_and_a_prediction(start, setting, fields, decoding):
    server = start(decoding=setting)
    details = server.post("/chat", HI | fields).json()["usage"]["completion_tokens_details"]
    job = server.model.jobs[0]
    is_predicted = "prediction" in fields and decoding == "causal"
    assert job.sampling.decoding == decoding
    assert bool(job.prediction) == is_predicted
    assert ("accepted_prediction_tokens" in details) == is_predicted


def test_every_protocol_takes_the_suffix_after_an_adapters_name_too(start, tmp_path):
    server = start(adapters={"sql": str(adapters.write(tmp_path / "sql"))})
    bodies = {"/chat": HI, "/v1/messages": HI, "/v1/completions": {"prompt": "a"}, "/v1/responses": {"input": "a"}}
    for path, body in bodies.items():
        reply = server.post(path, body | {"model": "sql:causal"}).json()
        job = server.model.jobs[-1]
        assert reply["model"] == "sql:causal"
        assert job.adapter == "sql"
        assert job.sampling.decoding == "causal"
    assert {"gemma:causal", "sql:causal"} <= {model.id for model in server.openai.models.list()}
    assert server.openai.models.retrieve("gemma:causal").id == "gemma:causal"


def test_settings_give_the_defaults_for_drafts_and_the_late_threshold(start):
    server = start(draft_sources="Context, canvas", late_confidence_threshold=0.05)
    for fields in ({}, {"draft_sources": [], "late_confidence_threshold": 0}):
        server.post("/chat", CAUSAL | PREDICTED | fields)
    found = [
        (job.sampling.draft_sources, job.prediction, job.sampling.late_confidence_threshold)
        for job in server.model.jobs
    ]
    assert found == [(("context", "canvas"), (), 0.05), ((), (), 0)]


def test_the_setting_gives_the_default_schedule_and_a_request_may_choose_the_other(start):
    server = start(temperature_schedule="Entropy")
    for fields in ({}, {"temperature_schedule": "LINEAR"}):
        server.chat(extra_body=fields)
    assert [job.sampling.temperature_schedule for job in server.model.jobs] == ["entropy", "linear"]


@pytest.mark.parametrize(
    "fields", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 5}, {"repeat_penalty": 5}]
)
def test_a_penalty_changes_a_causal_reply_and_no_other(real, fields):
    causal = CAUSAL | {"temperature": 0.8, "max_tokens": 60}
    diffusion = HI | {"num_inference_steps": 2}
    assert text_of(real, causal | fields) != text_of(real, causal)
    assert text_of(real, diffusion | fields) == text_of(real, diffusion)


def test_logit_bias(real, vocabulary):
    assert text_of(real, CAUSAL | {"logit_bias": {vocabulary.encode(["q"])[0]: 100}}) == "q" * 24


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"decoding": "beam"}, "decoding"),
        ({"logit_bias": {"5": 1}}, '"decoding": "causal"'),
        (CAUSAL | {"logit_bias": {"384": 1}}, "token ids must be from 0 to 383"),
        (CAUSAL | {"logit_bias": {"5": 101}}, "a bias must be"),
        (CAUSAL | {"presence_penalty": 3}, "presence_penalty must be"),
        (CAUSAL | {"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"prediction": {"content": "é" * 5000}}, "A prediction may have at most 4,096 tokens"),
        ({"logprob_token_ids": [384]}, "below 384"),
        ({"vllm_xargs": {"diffusion_magic": 1}}, "diffusion_magic is not supported"),
        ({"vllm_xargs": {"diffusion_pinned": [0]}}, "needs diffusion_seed_canvas"),
        ({"vllm_xargs": SEEDED | {"diffusion_pinned": [CANVAS]}}, "positions must be below"),
        ({"vllm_xargs": SEEDED | {"diffusion_canvas_length": 4}}, "It has 8, and the canvas is 4 wide"),
        ({"vllm_xargs": {"diffusion_seed_canvas": [384] * CANVAS}}, "token ids must be below 384"),
        ({"vllm_xargs": {"diffusion_canvas_length": 9}}, "at most 8"),
        (CAUSAL | {"vllm_xargs": SEEDED}, "needs diffusion"),
        ({"vllm_xargs": SEEDED, "response_format": {"type": "json_object"}}, "cannot be held to a schema"),
    ],
)
def test_refusals(server, fields, message):
    response = server.post("/chat", HI | fields)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_a_prediction_is_counted_and_its_passes_are_shown(real, vocabulary):
    letters = {vocabulary.encode([letter])[0]: 100 for letter in "BCDFGHJKLM"}
    body = CAUSAL | {"logit_bias": letters, "max_tokens": 60, "temperature": 2, "draft_sources": ["prediction"]}
    plain = real.post("/chat", body).json()
    text = plain["choices"][0]["message"]["content"]
    parts = [{"type": "text", "text": part} for part in (text[:30], "000", text[30:])]
    streaming = {"stream": True, "stream_options": {"include_usage": True, "include_drafts": True}}
    *chunks, last = frames(real.post("/chat", body | streaming | {"prediction": {"content": parts}}))
    passes = [each for chunk in chunks for each in chunk.get("passes", [])]
    details = last["usage"]["completion_tokens_details"]
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == text
    assert "".join("".join(each["draft"][: each["kept"]]) + each["written"] for each in passes) == text
    assert details["accepted_prediction_tokens"] == 60
    assert details["rejected_prediction_tokens"] == 3
    assert plain["timings"]["steps"] == 60
    assert plain["timings"]["blocks"] == 0
    assert last["timings"]["steps"] == len(passes)
    assert len(passes) == 60 - last["timings"]["draft_n_accepted"]
    assert len(passes) < 10
    assert last["timings"]["draft_n"] == sum(len(each["draft"]) for each in passes)


def test_a_schema_holds_without_repairs(real):
    schema = {"type": "array", "items": {"enum": ["a", 1, None]}, "minItems": 2, "maxItems": 3}
    form = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    reply = real.post("/chat", CAUSAL | {"response_format": form, "max_tokens": 300}).json()
    assert len(json.loads(reply["choices"][0]["message"]["content"])) in (2, 3)
    assert reply["timings"]["repairs"] == 0


def test_a_causal_reply_survives_its_replica(real, tiny_folder, tiny_engine, tmp_path):
    async def dying(job, session):
        async with aclosing(tiny_engine.generate(job)) as updates:
            async for update in updates:
                yield update
                if isinstance(update, Block) and not job.produced:
                    raise ReplicaLost("killed")

    body = CAUSAL | {"max_tokens": 100, "frequency_penalty": 1, "prompt_logprobs": 0}
    with serving(tiny_folder, dying, tmp_path) as server:
        found, expected = (each.post("/chat", body).json() for each in (server, real))
    assert found["timings"]["resumes"] == 1
    assert found["choices"] == expected["choices"]
    assert len(found["prompt_logprobs"]) == found["usage"]["prompt_tokens"]


async def test_tokens_that_wait_together_travel_together(tiny_engine, monkeypatch):
    monkeypatch.setattr("serve_app.engine.engine.STREAM_INTERVAL_S", 0.3)
    _, *blocks = [update async for update in tiny_engine.generate(causal_job(5, 40, temperature=0))]
    assert sum(len(block.tokens) for block in blocks) == 40
    assert len(blocks) < 20


def test_vllms_fields_pin_and_read_a_canvas(real, vocabulary):
    seed = [*vocabulary.encode_raw("Z<turn|>"), 50, 51]
    extras = {"diffusion_seed_canvas": seed, "diffusion_pinned": [1, 0], "diffusion_canvas_length": 4, "other": 1}
    extras |= {"diffusion_max_steps": 3, "diffusion_read_only": 1}
    body = HI | {"vllm_xargs": extras, "logprob_token_ids": [7, 9], "return_tokens_as_token_ids": True}
    reply = real.post("/chat", body | {"confidence_threshold": 0}).json()
    scores = reply["choices"][0]["logprobs"]["content"]
    assert [each["token"] for each in scores[:2]] == [f"token_id:{token}" for token in seed[:2]]
    assert [[other["token"] for other in each["top_logprobs"]] for each in scores] == [["token_id:7", "token_id:9"]] * 4
    assert reply["timings"]["steps"] == 3
    assert reply["usage"]["completion_tokens"] == 4
    assert text_of(real, HI | {"vllm_xargs": extras | {"diffusion_read_only": False}}) == "Z"


def test_only_free_diffusion_tries_an_empty_answer_again(server):
    for fields in ({"decoding": "causal"}, {"vllm_xargs": SEEDED}):
        server.model.say("<turn|>")
        assert text_of(server, HI | fields) == ""
    assert [job.sampling.seed_canvas for job in server.model.jobs] == [None, SeedCanvas(tuple(range(100, 108)))]


def test_causal_choices_and_later_requests_share_a_raw_prompt(real):
    body = {"prompt": list(range(200, 300)), "decoding": "causal", "max_tokens": 1}
    real.post("/v1/completions", body | {"n": 3})
    eventually(lambda: len(real.contexts[-1].choice_stats) == 3)
    assert sorted(stats.cached_tokens for stats in real.contexts[-1].choice_stats) == [0, 99, 99]
    assert real.post("/v1/completions", body).json()["timings"]["cache_n"] == 99


def test_only_the_last_colon_of_a_name_sets_off_a_decoding():
    names = ["gemma:26b:causal", "gemma:26b"]
    assert list(map(split_model_name, names)) == [("gemma:26b", "causal"), ("gemma:26b", None)]


def test_under_diffusion_no_penalty_reaches_the_engine_whatever_its_value(server):
    server.post("/chat", HI | {"frequency_penalty": 9, "presence_penalty": 9, "repetition_penalty": 0})
    defaults = {"decoding": "diffusion", "draft_sources": DRAFT_SOURCES, "temperature_schedule": "linear"}
    assert server.model.jobs[0].sampling == SamplingParams(seed=1, **defaults)
