"""Chat Completions, as OpenAI's SDK sees it."""

import asyncio
import json

import openai
import pytest

from serve_app.errors import GenerationFailed
from tests.support.cases import each_case
from tests.support.scripts import Q, call, calling
from tests.support.serving import eventually, frames

TIDES = {"type": "function", "function": {"name": "tides", "parameters": {"type": "object"}}}
HI = {"messages": [{"role": "user", "content": "Hi"}]}
CHAT = "/v1/chat/completions"
FULL_TURN = "<|channel>thought\nLook.<channel|>Checking é." + call("tides", f"port:{Q}Cork{Q}") + calling("tides")


@each_case("requests.jsonl")
def test_requests_of_real_clients(server, case):
    response = server.post(case["path"], case["body"], headers=case.get("headers"))
    assert response.status_code == case["expect"]["status"], response.text
    assert response.is_success or response.json()["error"]["message"]


def test_a_whole_reply(server, vocabulary):
    server.model.say(FULL_TURN)
    server.model.cached_tokens = 3
    reply = server.chat(tools=[TIDES], reasoning_effort="low")
    message = reply.choices[0].message
    tokens = len(vocabulary.encode_raw(FULL_TURN))
    assert reply.model == "gemma"
    assert reply.choices[0].finish_reason == "tool_calls"
    assert message.reasoning_content == "Look."
    assert message.reasoning == "Look."
    assert message.content == "Checking é."
    assert [json.loads(each.function.arguments) for each in message.tool_calls] == [{"port": "Cork"}, {}]
    assert len({each.id for each in message.tool_calls}) == 2
    assert reply.usage.prompt_tokens == len(server.model.jobs[0].tokens)
    assert reply.usage.completion_tokens == tokens
    assert reply.usage.prompt_tokens_details.cached_tokens == 3
    blocks = -(-tokens // 5)
    assert reply.timings | {"prompt_n": 0} == {
        **{"prompt_n": 0, "cache_n": 3, "prompt_ms": 2, "predicted_n": tokens, "predicted_ms": 10 * blocks},
        **{"predicted_per_second": round(100 * tokens / blocks, 3), "queue_ms": 1, "blocks": blocks},
        **{"steps": 2 * blocks, "unconverged_blocks": 0, "repairs": 0, "retries": 0, "resumes": 0},
        **{"draft_n": 0, "draft_n_accepted": 0, "endings": 0},
    }


def test_a_stream_sends_whole_calls_and_ends_with_usage(server):
    server.model.say(FULL_TURN)
    *chunks, last = server.chat(
        tools=[TIDES], reasoning_effort="low", stream=True, stream_options={"include_usage": True}
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert deltas[0].role == "assistant"
    assert "".join(delta.content or "" for delta in deltas) == "Checking é."
    calls = [each for delta in deltas for each in delta.tool_calls or []]
    assert [(each.index, each.function.arguments) for each in calls] == [(0, '{"port": "Cork"}'), (1, "{}")]
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "tool_calls"]
    assert last.choices == []
    assert last.timings["predicted_n"] == last.usage.completion_tokens


def test_a_block_is_sent_before_the_next_is_made(server):
    gate = asyncio.Event()
    server.model.say(["First", gate, " next<turn|>"])
    chunks = server.chat(stream=True)
    assert [next(chunks).choices[0].delta.content for _ in range(2)] == ["", "First"]
    server.loop.call_soon_threadsafe(gate.set)
    assert list(chunks)[-1].timings["blocks"] == 3


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"enable_thinking": True}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"reasoning_effort": "high"}, True),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "high", "enable_thinking": False}, False),
    ],
)
def test_thinking_in_its_three_spellings(server, fields, thinks):
    server.chat(extra_body=fields)
    assert ("<|think|>" in server.model.prompt) == thinks


def test_sampler_settings_reach_the_job(server):
    extra = {"top_k": "5", "num_inference_steps": 7, "canvas_length": 4, "entropy_bound": 1, "confidence_threshold": 0}
    server.chat(seed=3, temperature=0.5, top_p=0.9, extra_body=extra)
    server.chat(temperature=0)
    server.chat(), server.chat()
    expected = {"seed": 3, "temperature": 0.5, "top_p": 0.9, "top_k": 5, "max_steps": 7, "canvas_length": 4}
    expected |= {"entropy_bound": 1, "confidence_threshold": 0}
    assert vars(server.model.jobs[0].sampling).items() >= expected.items()
    greedy, first, second = (job.sampling.seed for job in server.model.jobs[1:])
    assert greedy == 0
    assert first != second


def test_the_default_limit_is_the_rest_of_the_context_unless_set(start):
    for server, expected in ((start(), None), (start(default_max_completion_tokens=99), 99)):
        server.chat()
        job = server.model.jobs[0]
        assert job.max_tokens == (expected or 4096 - len(job.tokens))


def test_limits_and_stop_strings(server):
    server.model.say("0123456789<turn|>", ["one two thr", "ee four", asyncio.Event()])
    cut = server.chat(max_tokens=99, max_completion_tokens=7)
    stopped = server.chat(stop="three")
    assert cut.choices[0].message.content == "0123456"
    assert cut.choices[0].finish_reason == "length"
    assert stopped.choices[0].message.content == "one two "
    assert stopped.choices[0].finish_reason == "stop"
    assert stopped.usage.completion_tokens == len("one two three")
    eventually(lambda: server.model.open_jobs == 0)


def test_tool_choice(server):
    server.model.say(FULL_TURN, calling("tides"))
    assert len(server.chat(tools=[TIDES], parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert server.chat(tools=[TIDES], tool_choice="none").choices[0].message.tool_calls is None
    assert "declaration" not in server.model.prompt
    assert [job.constraint for job in server.model.jobs] == [None, None]


def test_flat_and_custom_tools(server):
    server.model.say(calling("patch", f"input:{Q}+ a line{Q}"))
    reply = server.chat(tools=[{"name": "tides"}, {"type": "custom", "custom": {"name": "patch"}}])
    assert reply.choices[0].message.tool_calls[0].custom.input == "+ a line"
    assert "declaration:tides" in server.model.prompt
    form = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[+].*"}}
    server.chat(tools=[{"type": "custom", "custom": {"name": "patch", "format": form}}])
    assert "[+].*" in server.model.jobs[-1].constraint.grammar


def test_an_empty_answer_is_retried_narrower_with_new_seeds(server):
    server.model.block_size = 30
    server.model.say("<turn|>", "<|channel>thought\n<channel|>\n<turn|>", "Yes.<turn|>", *["<turn|>"] * 3)
    reply = server.chat(seed=1)
    assert reply.choices[0].message.content == "Yes."
    assert reply.timings["retries"] == 2
    assert reply.usage.completion_tokens == 5
    assert [job.first_canvas_length for job in server.model.jobs] == [None, 4, 2]
    assert len({job.sampling.seed for job in server.model.jobs}) == 3
    empty = server.chat()
    assert empty.choices[0].message.content == ""
    assert empty.choices[0].finish_reason == "stop"
    assert empty.timings["retries"] == 2


def test_choices_share_a_prefill_and_count_the_prompt_once(server):
    server.model.say("A<turn|>", "A longer one<turn|>", "C<turn|>")
    reply = server.chat(n=3, seed=5)
    jobs = server.model.jobs
    assert [(choice.index, choice.message.content) for choice in reply.choices] == list(
        enumerate(["A", "A longer one", "C"])
    )
    assert reply.usage.prompt_tokens == len(jobs[0].tokens)
    assert reply.usage.completion_tokens == 17
    assert [(job.sampling.seed, job.branch_points[-1]) for job in jobs] == [
        (5 + n, len(jobs[0].tokens)) for n in range(3)
    ]
    assert len(set(server.model.sessions)) == 1


def test_logprobs_cover_the_answer_and_nothing_else(server):
    server.model.say("<|channel>thought\nHm<channel|>né, END more<turn|>")
    choice = server.chat(logprobs=True, top_logprobs=1, stop="END", reasoning_effort="low").choices[0]
    assert (
        bytes(byte for each in choice.logprobs.content for byte in each.bytes).decode()
        == choice.message.content
        == "né, "
    )
    assert {(each.logprob, len(each.top_logprobs)) for each in choice.logprobs.content} == {(-0.5, 1)}


def test_drafts_are_ordinary_chunks_and_off_by_default(server):
    server.model.say("Hello you<turn|>")
    chunks = list(server.chat(stream=True, stream_options={"include_drafts": True}))
    drafts = [chunk for chunk in chunks if hasattr(chunk, "draft")]
    assert [(chunk.draft["block"], "".join(chunk.draft["tokens"])) for chunk in drafts] == [(0, "Hello"), (1, " you")]
    assert drafts[0].draft | {"tokens": 0} == {
        "block": 0,
        "step": 1,
        "tokens": 0,
        "confidence": [0.5] * 5,
        "accepted": [True] * 5,
    }
    assert all(chunk.choices[0].delta.to_dict() == {} for chunk in drafts)
    list(server.chat(stream=True))
    assert not server.model.jobs[-1].sampling.include_drafts


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages.0.content.0.text"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "'input_audio' is not supported"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": 17}, "n: "),
        ({"num_inference_steps": 257}, "num_inference_steps"),
        ({"canvas_length": 9}, "at most 8"),
        ({"stop": ["x"] * 33}, "stop"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [{"type": "function", "function": {}}]}, "name"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
    ],
)
def test_bad_input_is_400_and_names_its_cause(server, fields, named):
    response = server.post(CHAT, HI | {"stream": True} | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
    assert not server.model.jobs


def test_overflow_has_its_code(server):
    for length in (5000, 2**22):
        with pytest.raises(openai.BadRequestError) as raised:
            server.chat("x" * length, stream=True)
        assert raised.value.code == "context_length_exceeded"


def test_a_failure_after_the_start_is_an_error_in_the_stream(server):
    server.model.say(*[["Some ", GenerationFailed("NaN")]] * 2)
    assert server.post(CHAT, HI).status_code == 500
    streamed = server.post(CHAT, HI | {"stream": True})
    assert frames(streamed)[-1]["error"]["message"] == "NaN"
    assert streamed.text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("path", ["/chat", "/chat/completions"])
def test_other_paths(server, path):
    assert server.post(path, HI).json()["choices"][0]["message"]["content"] == "Fine."


def test_models_and_health(start, tiny_folder):
    server = start(served_model_name="big", model_aliases="a/b, c", model_owner="us", model_created=7)
    names = ["big", tiny_folder.name, "a/b", "c", "big:causal"]
    assert (
        [model.id for model in server.openai.models.list()]
        == [model.id for model in server.anthropic.models.list()]
        == names
    )
    card = server.http.get("/models/a/b").json()
    assert card["owned_by"] == "us"
    assert card["created"] == 7
    assert card["context_length"] == 4096
    assert card["canvas_length"] == 8
    assert server.http.get("/v1/models/other").status_code == 404
    assert server.http.head("/health").status_code == 200
    assert server.http.post("/health").status_code == 405
    assert CHAT in server.http.get("/").json()["routes"]
    for server.health, status in (("ok", 200), ("idle", 200), ("unavailable", 503)):
        response = server.http.get("/v1/health")
        assert response.status_code == status
        assert response.json() == {"status": server.health}
    assert not server.model.jobs
