"""vLLM's `return_token_ids`: exactly the tokens that were sampled, with one log probability each."""

import pytest

from tests.support.scripts import calling
from tests.support.serving import frames

HI = {"messages": [{"role": "user", "content": "Hi"}], "return_token_ids": True}
TOOLS = [{"type": "function", "function": {"name": "look"}}]


@pytest.mark.parametrize(
    "output", ["Hello there.<turn|>", f"<|channel>thought\nHm.<channel|>{calling('look')}", "a<pad><pad>b<eos>"]
)
def test_a_chat_lists_thoughts_calls_padding_and_the_stop_token(server, vocabulary, output):
    body = HI | {"tools": TOOLS, "enable_thinking": True, "logprobs": True, "return_tokens_as_token_ids": True}
    sampled = vocabulary.encode_raw(output)
    server.model.say(output, output)
    whole = server.post("/chat", body).json()
    (choice,) = whole["choices"]
    assert choice["token_ids"] == sampled
    assert [each["token"] for each in choice["logprobs"]["content"]] == [f"token_id:{token}" for token in sampled]
    assert whole["usage"]["completion_tokens"] == len(sampled)
    assert whole["prompt_token_ids"] == server.model.jobs[0].tokens

    chunks = frames(server.post("/chat", body | {"stream": True}))
    assert chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"]
    assert [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", [])] == sampled


def test_each_completion_has_its_own_prompt_and_tokens(server, vocabulary):
    server.model.say(*["one two<eos>"] * 4)
    body = {"prompt": [[40], [41, 42]], "n": 2, "logprobs": 0, "return_token_ids": True}
    choices = server.post("/v1/completions", body).json()["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [[40], [40], [41, 42], [41, 42]]
    for choice in choices:
        assert choice["token_ids"] == vocabulary.encode_raw("one two<eos>")
        assert len(choice["logprobs"]["token_logprobs"]) == len(choice["token_ids"])


def test_they_end_with_the_token_that_completes_a_stop_string(server, vocabulary):
    server.model.say("one; two<turn|>")
    (choice,) = server.post("/chat", HI | {"stop": ";"}).json()["choices"]
    assert choice["message"]["content"] == "one"
    assert choice["token_ids"] == vocabulary.encode_raw("one;")


def test_an_answer_that_was_tried_again_has_only_the_last_try(server, vocabulary):
    server.model.say("<turn|>", "Yes.<turn|>")
    assert server.post("/chat", HI).json()["choices"][0]["token_ids"] == vocabulary.encode_raw("Yes.<turn|>")


def test_the_end_of_a_thought_that_a_budget_forced_is_listed_as_certain(server, vocabulary):
    server.model.say("<|channel>thought\n" + "very " * 20, "Done.<turn|>")
    body = HI | {"enable_thinking": True, "thinking_token_budget": 12, "logprobs": True}
    (choice,) = server.post("/chat", body).json()["choices"]
    first, second = server.model.jobs
    assert first.tokens + choice["token_ids"] == second.tokens + vocabulary.encode_raw("Done.<turn|>")
    assert [each["token"] for each in choice["logprobs"]["content"] if each["logprob"] == 0] == ["<channel|>"]
    assert len(choice["logprobs"]["content"]) == len(choice["token_ids"])


def test_scoring_the_ids_gives_their_log_probabilities_again(real):
    body = HI | {"decoding": "causal", "seed": 1, "max_tokens": 30, "ignore_eos": True, "logprobs": True}
    whole = real.post("/chat", body).json()
    (choice,) = whole["choices"]
    scoring = {"prompt": whole["prompt_token_ids"] + choice["token_ids"], "max_tokens": 0, "echo": True, "logprobs": 0}
    scored = real.post("/v1/completions", scoring).json()["choices"][0]["logprobs"]["token_logprobs"]
    assert [each["logprob"] for each in choice["logprobs"]["content"]] == pytest.approx(scored[-30:], abs=1e-3)


def test_asking_for_them_changes_nothing_else(server):
    body = {"prompt": "Hi", "prompt_logprobs": 0, "seed": 1}
    plain = server.post("/v1/completions", body)
    server.post("/v1/completions", body | {"return_token_ids": True})
    assert "token_ids" not in plain.text
    assert len({job.sampling for job in server.model.jobs}) == 1


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", HI | {"max_tokens": 9}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/fim/completions", {"prompt": "a"}),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}),
    ],
)
def test_a_route_that_has_no_place_for_them_refuses(server, path, body):
    refused = server.post(path, body | {"return_token_ids": True})
    assert refused.status_code == 400
    assert "token_ids" in refused.text.replace("token ids", "token_ids")
