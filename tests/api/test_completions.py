import pytest


def complete(server, prompt, **fields):
    return server.openai.completions.create(model="any", prompt=prompt, **fields)


def test_a_raw_prompt_keeps_its_control_tokens_and_so_does_the_reply(server, vocabulary):
    server.model.say("<|channel>é<channel|>b<turn|>")
    reply = complete(server, "<|turn>user\nHi")
    assert server.model.jobs[0].tokens == vocabulary.encode_raw("<bos><|turn>user\nHi")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("<|channel>é<channel|>b", "stop")


def test_batches_token_prompts_echo_and_logprobs(server, vocabulary):
    echoed = complete(server, ["a", vocabulary.encode(["bc"])], n=2, echo=True, max_tokens=2)
    assert [choice.text for choice in echoed.choices] == ["aFi", "aFi", "bcFi", "bcFi"]
    assert (echoed.usage.prompt_tokens, echoed.usage.completion_tokens) == (4, 8)
    server.model.say("abcdefg<turn|>")
    scores = complete(server, "a", logprobs=1).choices[0].logprobs
    assert (scores.tokens, scores.text_offset) == (list("abcdefg"), list(range(7)))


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
    assert (found["count"], found["max_model_len"], found["token_strs"][2]) == (5, 4096, "<turn|>")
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
