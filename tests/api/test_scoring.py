"""A prompt's likelihood, as lm-evaluation-harness and vLLM's clients ask for it."""

import pytest

from tests.support.driving import causal_logits, prompt_of
from tests.support.serving import frames


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_echo_gives_every_tokens_causal_logprob(real, reference, max_tokens):
    prompts = [prompt_of(40), prompt_of(1, 1)]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    reply = real.post("/v1/completions", body | {"return_tokens_as_token_ids": True}).json()
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        scores = choice["logprobs"]
        tokens = [int(name.removeprefix("token_id:")) for name in scores["tokens"]]
        assert tokens[: len(prompt)] == prompt
        assert len(tokens) == len(prompt) + max_tokens
        expected = causal_logits(reference, tokens)[:-1].log_softmax(-1)
        own = [expected[at, token].item() for at, token in enumerate(tokens[1:])]
        assert scores["token_logprobs"] == pytest.approx([None, *own], abs=1e-3)
        assert scores["top_logprobs"][0] is None
        assert [max(top.values()) for top in scores["top_logprobs"][1:]] == pytest.approx(expected.amax(-1), abs=1e-3)
    assert reply["usage"]["completion_tokens"] == 2 * max_tokens
    assert reply["timings"]["steps"] <= 2 * max_tokens


def test_a_stop_token_is_scored_too_since_the_harness_drops_the_last(real, vocabulary):
    body = {"prompt": [40, 41], "echo": True, "logprobs": 0, "max_tokens": 1}
    (choice,) = real.post("/v1/completions", body | {"logit_bias": {vocabulary.encode_raw("<eos>")[0]: 100}}).json()[
        "choices"
    ]
    assert choice["logprobs"]["tokens"][2:] == ["<eos>"]
    assert choice["finish_reason"] == "stop"


def test_offsets_are_into_the_text_whole_or_streamed(real):
    body = {"prompt": "é<turn|>xy", "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = real.post("/v1/completions", body).json()["choices"]
    assert choice["text"] == "é<turn|>xy"
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 8, 9]
    pieces = [chunk["choices"][0] for chunk in frames(real.post("/v1/completions", body | {"stream": True}))]
    streamed = [each for piece in pieces for each in piece["logprobs"]["token_logprobs"]]
    assert streamed == pytest.approx(choice["logprobs"]["token_logprobs"], abs=1e-4)


def test_prompt_logprobs_have_vllms_form(real, reference):
    chat = {"messages": [{"role": "user", "content": "Hi there"}]}
    tokens = real.post("/tokenize", chat).json()["tokens"]
    fields = {"prompt_logprobs": 2, "max_tokens": 1}
    expected = causal_logits(reference, tokens).log_softmax(-1)
    (completion,) = real.post("/v1/completions", fields | {"prompt": tokens}).json()["choices"]
    assert completion["logprobs"] is None
    for first, *rest in (completion["prompt_logprobs"], real.post("/chat", chat | fields).json()["prompt_logprobs"]):
        assert first is None
        for row, token, entry in zip(expected[:-1], tokens[1:], rest, strict=True):
            assert set(map(int, entry)) == {token, *row.topk(2).indices.tolist()}
            for each, score in entry.items():
                assert score["logprob"] == pytest.approx(row[int(each)].item(), abs=1e-3)
                assert abs(score["rank"] - 1 - (row > row[int(each)]).sum()) <= (int(each) == token)


def test_tokenizer_info_names_tokens_that_tokenize_knows(server):
    info = server.http.get("/tokenizer_info").json()
    for name in ("eos_token", "bos_token", "pad_token"):
        assert server.post("/tokenize", {"prompt": info[name]}).json()["count"] == 1


def test_offsets_count_text_that_is_held_back(real, vocabulary):
    body = {
        "prompt": "x",
        "echo": True,
        "logprobs": 0,
        "max_tokens": 30,
        "logit_bias": {vocabulary.encode([" "])[0]: 100},
    }
    assert real.post("/v1/completions", body).json()["choices"][0]["logprobs"]["text_offset"] == [0, *range(31)]


def test_a_prompt_is_scored_even_if_a_forced_opening_would_use_up_the_limit(real):
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "f"}], "tool_choice": "required"}
    reply = real.post("/chat", body | {"max_tokens": 1, "prompt_logprobs": 0}).json()
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
