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
