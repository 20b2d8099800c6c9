"""Completions, and the tokenizer's routes."""

import pytest

from serve_app.api.completions.schema import CompletionRequest
from serve_app.api.http.validation import InvalidFields, validate
from tests.support.serving import frames


def complete(server, prompt, **fields):
    return server.openai.completions.create(model="any", prompt=prompt, **fields)


def test_a_raw_prompt_keeps_its_control_tokens_and_so_does_the_reply(server, vocabulary):
    server.model.say("<|channel>é<channel|>b<turn|>")
    reply = complete(server, "<|turn>user\nHi")
    assert server.model.jobs[0].tokens == vocabulary.encode_raw("<bos><|turn>user\nHi")
    assert reply.choices[0].text == "<|channel>é<channel|>b"
    assert reply.choices[0].finish_reason == "stop"


def test_batches_token_prompts_echo_and_logprobs(server, vocabulary):
    echoed = complete(server, ["a", vocabulary.encode(["bc"])], n=2, echo=True, max_tokens=2)
    assert [choice.text for choice in echoed.choices] == ["aFi", "aFi", "bcFi", "bcFi"]
    assert echoed.usage.prompt_tokens == 4
    assert echoed.usage.completion_tokens == 8
    server.model.say("abcdefg<turn|>")
    scores = complete(server, "a", logprobs=1).choices[0].logprobs
    assert scores.tokens == list("abcdefg")
    assert scores.text_offset == list(range(7))


def test_a_stream(server):
    text = server.post("/v1/completions", {"prompt": "a", "stream": True}).text
    assert '"text":"Fine."' in text
    assert text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize(
    "fields", [{"prompt": [10**6]}, {"prompt": []}, {"prompt": [[]]}, {"max_tokens": 0}, {"best_of": 2}]
)
def test_refusals(server, fields):
    assert server.post("/v1/completions", {"prompt": "a"} | fields).status_code == 400


def test_tokenize_and_detokenize(server):
    found = server.post("/tokenize", {"prompt": "a <turn|>é", "return_token_strs": True}).json()
    assert found["count"] == 5
    assert found["max_model_len"] == 4096
    assert found["token_strs"][2] == "<turn|>"
    assert server.post("/detokenize", {"tokens": found["tokens"]}).json() == {"prompt": "a <turn|>é"}
    assert server.post("/detokenize", {"tokens": [2**40]}).status_code == 400

    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "f"}], "enable_thinking": True}
    server.post("/chat", chat)
    assert server.post("/tokenize", chat).json()["tokens"] == server.model.jobs[0].tokens


def test_add_special_tokens_decides_on_bos(server, vocabulary):
    for fields, prompt in (({}, "<bos>a"), ({"add_special_tokens": False}, "a"), ({"prompt": "<bos>a"}, "<bos>a")):
        server.post("/v1/completions", {"prompt": "a"} | fields)
        assert server.model.prompt == prompt
    for fields, prompt in (({}, "a"), ({"add_special_tokens": True}, "<bos>a")):
        assert vocabulary.spell(server.post("/tokenize", {"prompt": "a"} | fields).json()["tokens"]) == prompt


def test_a_completion_ends_at_a_stop_string_or_else_after_sixteen_tokens(server):
    server.model.say(*["0123456789" * 3] * 2)
    choices = [complete(server, "a", **fields).choices[0] for fields in ({"stop": "45"}, {})]
    assert [(each.text, each.finish_reason) for each in choices] == [("0123", "stop"), ("0123456789012345", "length")]


def test_logprob_token_ids_take_the_place_of_the_likeliest(real):
    body = {"prompt": "a", "max_tokens": 2, "decoding": "causal", "logit_bias": {40: 100}}
    reply = real.post("/v1/completions", body | {"logprob_token_ids": [7, 9], "return_tokens_as_token_ids": True})
    listed = [set(each) - {"token_id:40"} for each in reply.json()["choices"][0]["logprobs"]["top_logprobs"]]
    assert listed == [{"token_id:7", "token_id:9"}] * 2


def test_a_raw_prompts_schema_has_the_same_limit_as_any_other(server):
    huge = {"guided_json": {"description": "x" * 2**21}}
    assert "too large" in server.post("/v1/completions", {"prompt": "a"} | huge).json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_list_every_token_that_was_sampled_at_its_place_in_the_text(server, vocabulary, stream):
    server.model.say("a<|channel>b<pad>c<channel|>€d<turn|>")
    reply = server.post("/v1/completions", {"prompt": "a", "logprobs": 1, "stream": stream})
    choices = [chunk["choices"][0] for chunk in (frames(reply) if stream else [reply.json()])]
    tokens = [token for each in choices for token in each["logprobs"]["tokens"]]
    offsets = [offset for each in choices for offset in each["logprobs"]["text_offset"]]
    assert "".join(each["text"] for each in choices) == "a<|channel>bc<channel|>€d"
    assert tokens == [
        "a",
        "<|channel>",
        "b",
        "<pad>",
        "c",
        "<channel|>",
        r"bytes:\xe2",
        r"bytes:\x82",
        r"bytes:\xac",
        "d",
    ]
    assert offsets == [0, 1, 11, 12, 12, 13, 23, 23, 23, 24]


def test_no_alternative_hides_another_of_the_same_name(real):
    listed = [*range(20, 48), *range(148, 176), *range(276, 348)]  # signs, the same as bytes, and other bytes
    body = {"prompt": "a", "max_tokens": 3, "decoding": "causal", "logprob_token_ids": listed}
    reply = real.post("/v1/completions", body).json()
    assert {len(each) for each in reply["choices"][0]["logprobs"]["top_logprobs"]} == {128}


def test_long_scores_come_whole_and_the_same_in_a_stream(real):
    body = {"prompt": [40 + n % 99 for n in range(300)], "max_tokens": 0, "prompt_logprobs": 20}
    whole = real.post("/v1/completions", body).json()["choices"][0]["prompt_logprobs"]
    streamed = frames(real.post("/v1/completions", body | {"stream": True}))
    assert whole in [chunk["choices"][0].get("prompt_logprobs") for chunk in streamed]
    assert len(whole) == 300
    assert {len(entry) for entry in whole[1:]} <= {20, 21}


@pytest.mark.parametrize("fields", [{"prompt": [-100] * 999}, {"prompt": "a", "logit_bias": dict.fromkeys("abcdefgh")}])
def test_validation_stops_at_a_lists_first_bad_entry(fields):
    with pytest.raises(InvalidFields) as refusal:
        validate(CompletionRequest, fields)
    assert len(refusal.value.problems) <= 2
