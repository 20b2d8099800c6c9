"""The fields that vLLM adds to OpenAI's are honoured, or refused."""

import pytest

from tests.support.scripts import Q

HI = {"messages": [{"role": "user", "content": "Hi"}]}
ROUTES = {
    "/v1/chat/completions": HI,
    "/v1/completions": {"prompt": "Hi"},
    "/v1/messages": HI | {"max_tokens": 99},
    "/v1/responses": {"input": "Hi"},
}


def completed(real, **fields):
    body = {"prompt": "Hi", "seed": 1, "max_tokens": 12, "logprobs": 0, "return_tokens_as_token_ids": True}
    choice = real.post("/v1/completions", body | fields).json()["choices"][0]
    return [int(name.removeprefix("token_id:")) for name in choice["logprobs"]["tokens"]], choice["finish_reason"]


@pytest.mark.parametrize("decoding", ["diffusion", "causal"])
@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_reply_ends_before_a_stop_token_of_the_clients(real, decoding, ignore_eos):
    fields = {"decoding": decoding, "ignore_eos": ignore_eos}
    whole, _ = completed(real, **fields)
    stop = whole[4]
    assert completed(real, **fields, stop_token_ids=[stop]) == (whole[: whole.index(stop)], "stop")
    assert len(completed(real, **fields, stop_token_ids=[stop], min_tokens=6)[0]) >= 6


def test_a_stop_token_of_the_clients_completes_no_call(server, vocabulary):
    server.model.say(f"<|tool_call>call:delete{{path:{Q}/a{Q},")
    comma = vocabulary.encode([","])
    server.model._stops.update(comma)
    tools = [{"type": "function", "function": {"name": "delete"}}]
    assert not server.chat(tools=tools, extra_body={"stop_token_ids": comma}).choices[0].message.tool_calls


def test_a_call_whose_end_is_a_stop_token_of_the_clients_is_kept(server, vocabulary):
    server.model.say("<|tool_call>call:now{}<tool_call|>")
    end = vocabulary.encode_raw("<tool_call|>")
    server.model._stops.update(end)
    tools = [{"type": "function", "function": {"name": "now"}}]
    assert server.chat(tools=tools, extra_body={"stop_token_ids": end}).choices[0].message.tool_calls


def test_stop_tokens_are_checked_and_cut_no_schema(server):
    assert server.post("/chat", HI | {"stop_token_ids": [10**6]}).status_code == 400
    server.post("/chat", HI | {"stop_token_ids": [40], "response_format": {"type": "json_object"}, "max_tokens": 2})
    assert server.model.jobs[0].sampling.stop_token_ids == ()


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
@pytest.mark.parametrize(("budget", "is_cut"), [(-1, False), (0, True), (12, True)])
def test_thinking_token_budget_closes_a_thought(server, path, budget, is_cut):
    server.model.say("<|channel>thought\n" + "x" * 40 + "<channel|>Late.<turn|>", "Soon.<turn|>")
    thinking = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": budget}
    assert ("Soon." if is_cut else "Late.") in server.post(path, ROUTES[path] | thinking).text


def test_only_requests_with_the_same_cache_salt_share_a_prefix(real):
    body = {"prompt": list(range(120, 220)), "max_tokens": 1}
    replies = [real.post("/v1/completions", body | {"cache_salt": salt}).json() for salt in ("a", "b", "a", None)]
    assert [reply["timings"]["cache_n"] > 0 for reply in replies] == [False, False, True, False]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("name", "value", "neutral"),
    [
        ("allowed_token_ids", [40], []),
        ("bad_words", ["no"], []),
        ("use_beam_search", True, False),
        ("logits_processors", ["mine"], []),
        ("return_token_offsets", True, False),
        ("truncate_prompt_tokens", 1, 500),
        ("truncate_prompt_tokens", 1, -1),
    ],
)
def test_what_cannot_be_honoured_is_refused_unless_it_would_change_nothing(server, path, name, value, neutral):
    refused = server.post(path, ROUTES[path] | {name: value})
    assert refused.status_code == 400
    assert name in refused.text
    assert server.post(path, ROUTES[path] | {name: neutral}).status_code == 200


def test_what_only_some_requests_need_is_refused_only_in_those(server):
    def status(**fields):
        return server.post("/v1/completions", {"prompt": "Hi"} | fields).status_code

    assert status(include_stop_str_in_output=True) == status(thinking_token_budget=-1) == 200
    assert status(include_stop_str_in_output=True, stop="x") == status(thinking_token_budget=9) == 400
