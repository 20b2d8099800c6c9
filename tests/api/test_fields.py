"""Fields of other servers and gateways, each by its effect."""

import asyncio
import json
import logging
import re

import pytest

from serve_app.jobs import SamplingParams
from tests.support.images import data_url, encoded, noise
from tests.support.scripts import calling
from tests.support.serving import eventually, frames

HI = {"messages": [{"role": "user", "content": "Hi"}]}
PAIR = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
DECODINGS = pytest.mark.parametrize("decoding", ["diffusion", "causal"])
QUICK = {"seed": 0, "num_inference_steps": 1, "max_tokens": 400}
ROUTES = {
    "/chat": HI,
    "/v1/messages": HI | {"max_tokens": 99},
    "/v1/responses": {"input": "Hi"},
    "/v1/completions": {"prompt": "a"},
    "/v1/fim/completions": {"prompt": "a"},
    "/infill": {"input_prefix": "a", "input_suffix": ""},
}


def answer(reply):
    (choice,) = reply["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"json": PAIR}}, r"\[\s*[12]\s*,\s*[12]\s*\]\s*"),
        ({"guided_json": json.dumps(PAIR)}, r"\[\s*[12]\s*,\s*[12]\s*\]\s*"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}}, r"\s*7\s*"),
        ({"structured_outputs": {"json_object": True}, "max_tokens": 1}, r"\{"),
        ({"structured_outputs": {"regex": r"[0-9]{3}/x"}}, r"[0-9]{3}/x"),
        ({"guided_json": {"const": 7}, "response_format": {"type": "json_object"}}, r"\s*7\s*"),
        ({"guided_regex": "a|bb"}, "a|bb"),
        ({"structured_outputs": {"choice": ["a.b", 'say "é"']}}, 'a\\.b|say "é"'),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-9]\r\n'}}, "x[0-9]"),
        ({"guided_grammar": 'start: "y" /[a-c]/'}, "y[a-c]"),
    ],
)
def test_each_spelling_of_a_form_holds_the_answer_on_both_routes(real, fields, pattern):
    for path, body in (("/chat", HI), ("/v1/completions", {"prompt": "a", "decoding": "causal"})):
        assert re.fullmatch(pattern, answer(real.post(path, body | QUICK | fields).json()))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_choice": ["a"], "guided_regex": "b"}, "only one form"),
        ({"guided_grammar": "what"}, "neither Lark nor GBNF"),
        ({"guided_regex": "("}, "grammar cannot be enforced"),
        ({"guided_json": "{"}, "guided_json"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos cannot be combined"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens is above"),
    ],
)
def test_refusals(server, fields, message):
    assert message in server.post("/chat", HI | fields).json()["error"]["message"]


@pytest.mark.parametrize(("path", "body"), [("/chat", HI), ("/v1/completions", {"prompt": "a"})])
def test_a_top_level_structural_tag_is_refused_unless_it_is_null(server, path, body):
    refused = server.post(path, body | {"structural_tag": "{}"})
    assert refused.status_code == 400
    assert refused.json()["error"]["param"] == "structural_tag"
    assert server.post(path, body | {"structural_tag": None}).status_code == 200


@DECODINGS
def test_min_tokens_and_ignore_eos_put_off_the_end(real, vocabulary, decoding):
    eos = vocabulary.encode_raw("<eos>")[0]
    body = HI | QUICK | {"decoding": decoding, "max_tokens": 12}
    if decoding == "diffusion":
        body["vllm_xargs"] = {"diffusion_seed_canvas": [eos] * 8, "diffusion_pinned": [2]}
    else:
        body["logit_bias"] = {eos: 100}

    def length(**fields):
        return real.post("/chat", body | fields).json()["usage"]["completion_tokens"]

    assert length() == {"diffusion": 3, "causal": 1}[decoding]
    assert length(min_tokens=5) == {"diffusion": 12, "causal": 6}[decoding]
    assert length(ignore_eos=True) == 12


def test_a_stop_string_waits_for_min_tokens(server):
    server.model.say("x.x.x.x.<turn|>")
    assert answer(server.post("/chat", HI | {"stop": ".", "min_tokens": 4}).json()) == "x.x.x"


def test_usage_in_every_chunk_and_without_padding(server):
    server.model.say("12345678<pad><pad>9<turn|>")
    chunks = frames(server.post("/chat", HI | {"stream": True, "stream_options": {"continuous_usage_stats": True}}))
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts)
    assert counts[0] == 5
    assert counts[-1] == 10


@pytest.mark.parametrize(("path", "body"), [("/chat", HI), ("/v1/completions", {"prompt": "a"})])
def test_no_chunk_comes_before_the_first_block(start, path, body):
    server = start(keep_alive_s=0.05)
    gate = asyncio.Event()
    server.model.say([gate, "Late<turn|>"])
    with server.http.stream("POST", path, json=body | {"stream": True}) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": waiting"] * 2
        server.loop.call_soon_threadsafe(gate.set)
        assert "Late" in "".join(lines)


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"thinking": {"type": "enabled"}}, True),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, False),
        ({"reasoning": {"effort": "low"}}, True),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning": {"enabled": True}}, True),
        ({"reasoning": {"max_tokens": 50}}, True),
        ({"reasoning": {"enabled": False, "effort": "high"}}, False),
        ({"think": True}, True),
        ({"think": "high"}, True),
        ({"think": False, "reasoning_effort": "high"}, False),
        ({"think": "off"}, False),
        ({"thinking": {"type": "none"}}, False),
        ({"think": 1}, True),
        ({"input": "Hi", "chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"input": "Hi", "chat_template_kwargs": {"enable_thinking": False}, "reasoning": {"effort": "high"}}, False),
    ],
)
def test_each_way_to_ask_for_thinking(server, fields, thinks):
    server.post("/v1/responses" if "input" in fields else "/chat", HI | fields)
    assert ("<|think|>" in server.model.prompt) == thinks


def test_a_budget_closes_a_thought_but_never_inside_a_call(server):
    server.model.say("<|channel>thought\n12<|tool_call>call:f{a:123456789}<tool_call|>345", "Done<turn|>")
    server.post("/chat", HI | {"thinking": {"type": "enabled", "budget_tokens": 14}, "tools": [{"name": "f"}]})
    assert server.model.prompt.endswith("call:f{a:123456789}<tool_call|><channel|>")


def test_prefix_continues_the_final_message(server):
    server.post("/chat", {"messages": [*HI["messages"], {"role": "assistant", "content": "Once ", "prefix": True}]})
    assert server.model.prompt.endswith("model\nOnce ")


def test_descriptions_examples_and_failures_reach_the_prompt(server):
    form = {"type": "json_schema", "description": "A tide table", "schema": {"type": "string"}}
    tool = {"name": "f", "input_examples": [{"port": "Cork"}]}
    call = {"type": "function_call", "call_id": "c", "name": "f"}
    output = {"type": "function_call_output", "call_id": "c"}
    called = {"role": "assistant", "tool_calls": [{"id": "c", "name": "f"}]}
    for path, body, expected in [
        ("/chat", HI | {"response_format": {"type": "json_schema", "json_schema": form}}, "A tide table"),
        ("/v1/responses", {"input": "Hi", "text": {"format": form}}, "A tide table"),
        ("/chat", HI | {"tools": [tool]}, '{"port": "Cork"}'),
        ("/v1/messages", HI | {"tools": [tool], "max_tokens": 9}, '{"port": "Cork"}'),
        ("/v1/responses", {"input": [call, output | {"output": "No", "status": "failed"}]}, "response:f{error:"),
        ("/chat", {"messages": [called, {"role": "tool", "content": "No", "status": "error"}]}, "response:f{error:"),
        ("/chat", {"messages": [called, {"role": "tool", "content": "No", "is_error": True}]}, "response:f{error:"),
        ("/v1/responses", {"input": [call, output | {"output": "No", "status": "incomplete"}]}, "response:f{error:"),
        ("/v1/responses", {"input": [call, output | {"output": "No"}]}, "response:f{value:"),
        ("/chat", {"messages": [{"role": "developer", "content": "Be brief."}]}, "system\nBe brief."),
        ("/v1/responses", {"input": [{"role": "developer", "content": "Be brief."}]}, "system\nBe brief."),
    ]:
        server.post(path, body)
        assert expected in server.model.prompt


def test_an_unknown_field_is_logged_once_as_text(server, caplog):
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            server.post("/chat", HI | {"mirostat\n": 2, "max_denoising_steps": 3})
        eventually(lambda: len(server.contexts) == 2)
    assert re.findall("unknown field (.*),", caplog.text) == [r"'mirostat\n'"]


def test_each_way_to_ask_for_thinking_comes_before_the_next(server):
    def ways(on):
        effort = "high" if on else "minimal"
        return [
            {"enable_thinking": on},
            {"chat_template_kwargs": {"enable_thinking": on}},
            {"thinking": {"type": "enabled" if on else "disabled"}},
            {"reasoning": {"enabled": on}},
            {"think": on},
            {"reasoning_effort": effort},
            {"reasoning": {"effort": effort}},
        ]

    for on in (True, False):
        for earlier, later in zip(ways(on)[:-1], ways(not on)[1:], strict=True):
            server.post("/chat", HI | earlier | later)
            assert ("<|think|>" in server.model.prompt) == on, earlier


def test_thinking_in_responses_and_messages(server):
    for path, fields, thinks in [
        ("/v1/responses", {}, False),
        ("/v1/responses", {"reasoning": {"effort": "low"}}, True),
        ("/v1/responses", {"reasoning": {"effort": "none"}}, False),
        ("/v1/responses", {"reasoning": {"effort": "minimal", "summary": "auto"}}, False),
        ("/v1/responses", {"reasoning": {"summary": "auto"}}, True),
        ("/v1/responses", {"reasoning": {"generate_summary": "auto"}}, True),
        ("/v1/messages", {}, False),
        ("/v1/messages", {"chat_template_kwargs": {"enable_thinking": True}}, True),
        ("/v1/messages", {"thinking": {"type": "disabled"}}, False),
        ("/v1/messages", {"thinking": {"type": "adaptive"}}, True),
    ]:
        server.post(path, ROUTES[path] | fields)
        assert ("<|think|>" in server.model.prompt) == thinks, fields


def test_openrouters_budget_closes_a_thought_too(server):
    server.model.say("<|channel>thought\nabcdefghij", "Done<turn|>")
    message = server.post("/chat", HI | {"reasoning": {"max_tokens": 12}}).json()["choices"][0]["message"]
    assert message["reasoning"] == "abc"
    assert message["content"] == "Done"


def test_a_final_assistant_message_is_continued_only_on_request(server):
    messages = [*HI["messages"], {"role": "assistant", "content": "Once "}]
    for asked, ending in ((True, "model\nOnce "), (False, "model\nOnce<turn|>\n<|turn>model\n")):
        server.post("/chat", {"messages": messages, "continue_final_message": asked})
        assert server.model.prompt.endswith(ending)


def test_every_route_hands_the_fields_for_sampling_and_decoding_to_the_engine(server):
    sampling = {"seed": 3, "temperature": 0.5, "top_p": 0.9, "top_k": 5, "canvas_length": 4, "entropy_bound": 1}
    sampling |= {"min_p": 0.1, "freeze": True, "temperature_schedule": "entropy"}
    sampling |= {"confidence_threshold": 0.1, "late_confidence_threshold": 0.2}
    sampling |= {"frequency_penalty": 0.3, "presence_penalty": 0.4, "repetition_penalty": 1.5}
    others = {"decoding": "causal", "draft_sources": ("context",), "min_tokens": 2, "ignore_eos": True}
    for path, body in ROUTES.items():
        server.post(path, body | sampling | others | {"max_denoising_steps": 7})
        job = server.model.jobs.pop()
        assert job.sampling == SamplingParams(**sampling, **others, max_steps=7), path


def test_prompt_cache_key_names_the_conversation(server):
    for text, key in (("A", "one"), ("B", "one"), ("A", "two")):
        server.chat(text, prompt_cache_key=key)
    assert [server.model.sessions.index(session) for session in server.model.sessions] == [0, 0, 2]


def test_what_nothing_here_can_honour_is_refused_by_name(server):
    for path, name, value in [
        ("/chat", "functions", [{"name": "f"}]),
        ("/chat", "audio", {"voice": "alloy"}),
        ("/chat", "web_search_options", {}),
        ("/chat", "function_call", {"name": "f"}),
        ("/chat", "moderation", {"model": "any"}),
        ("/chat", "documents", [{"text": "Fog."}]),
        ("/chat", "chat_template", "{{ messages }}"),
        ("/chat", "return_prompt_text", True),
        ("/v1/messages", "mcp_servers", [{"name": "port"}]),
        ("/v1/messages", "compaction", {"type": "summarize"}),
        ("/v1/responses", "moderation", {"model": "any"}),
        ("/v1/responses", "multi_agent", {"enabled": True}),
        ("/v1/responses", "logit_bias", {"7": 1}),
        ("/v1/responses", "structured_outputs", {"regex": "a"}),
        ("/v1/responses", "previous_input_messages", [{"role": "user"}]),
        ("/v1/responses", "prompt", {"id": "pmpt_1"}),
    ]:
        assert server.post(path, ROUTES[path] | {name: value}).json()["error"]["message"] == f"{name} is not supported."
    assert not server.model.jobs


PICTURE = {"role": "user", "content": [{"type": "image_url", "image_url": data_url(encoded(noise(1)))}]}
BEGUN = [*HI["messages"], {"role": "assistant", "content": "Once"}]


@pytest.mark.parametrize(
    ("path", "name", "refused", "neutral"),
    [
        ("/chat", "echo", {"echo": True, "messages": BEGUN}, {"echo": True}),
        ("/chat", "function_call", {"function_call": {"name": "f"}}, {"function_call": "auto"}),
        ("/chat", "documents", {"documents": [{}]}, {"documents": [], "chat_template": "", "moderation": None}),
        (
            "/chat",
            "add_generation_prompt",
            {"add_generation_prompt": False},
            {"add_generation_prompt": False, "continue_final_message": True, "messages": BEGUN},
        ),
        (
            "/chat",
            "mm_processor_kwargs",
            {"mm_processor_kwargs": {"max_soft_tokens": 1120}, "messages": [PICTURE]},
            {"mm_processor_kwargs": {"max_soft_tokens": 280}, "messages": [PICTURE]},
        ),
        (
            "/chat",
            "media_io_kwargs",
            {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}, "messages": [PICTURE]},
            {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}, "mm_processor_kwargs": {"a": []}},
        ),
        ("/v1/messages", "thread", {"thread": {"type": "continue"}}, {"thread": {"type": "create"}}),
        (
            "/v1/messages/count_tokens",
            "thread",
            {"thread": {"type": "continue"}},
            {"compaction": {"type": "summarize"}},
        ),
        ("/v1/messages", "resumption", {"resumption": {"token": "t"}}, {"resumption": {"type": "enabled"}}),
        ("/v1/responses", "multi_agent", {"multi_agent": {"enabled": True}}, {"multi_agent": {"enabled": False}}),
    ],
)
def test_a_field_is_refused_only_where_it_would_change_the_reply(server, path, name, refused, neutral):
    body = ROUTES.get(path, HI)
    assert server.post(path, body | refused).json()["error"]["message"].startswith(name)
    assert server.post(path, body | neutral).status_code == 200


@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_a_thought_can_be_left_out_of_the_reply(server, fields):
    server.model.say(*["<|channel>thought\nHm.<channel|>Yes<turn|>"] * 2)
    for extra, thought in (({}, "Hm."), (fields, None)):
        message = server.post("/chat", HI | {"think": True} | extra).json()["choices"][0]["message"]
        assert message.get("reasoning") == thought
        assert message["content"] == "Yes"


def test_preserve_thinking_keeps_the_thoughts_that_led_to_calls(server):
    called = {"role": "assistant", "reasoning": "Look.", "tool_calls": [{"id": "c", "name": "f"}]}
    answered = {"role": "assistant", "reasoning": "Tell.", "content": "Four."}
    messages = [*HI["messages"], called, {"role": "tool", "content": "4"}, answered, *HI["messages"]]
    for preserved in (False, True):
        options = {"enable_thinking": True, "preserve_thinking": preserved}
        server.post("/chat", {"messages": messages, "chat_template_kwargs": options})
        assert ("Look." in server.model.prompt) == preserved
        assert "Tell." not in server.model.prompt


def test_a_response_echoes_its_penalties(server):
    response = server.post("/v1/responses", {"input": "Hi", "presence_penalty": 0.5, "frequency_penalty": -1}).json()
    assert response["presence_penalty"] == 0.5
    assert response["frequency_penalty"] == -1


def test_a_response_ends_at_a_stop_string(server):
    server.model.say("One, two<turn|>")
    assert server.respond(extra_body={"stop": ","}).output_text == "One"


def test_prewarming_reads_the_prompt_and_writes_nothing(real):
    instructions = "You mend nets. " * 20
    warming = real.respond("One", instructions=instructions, prompt_cache_options={"prewarm": True})
    assert warming.status == "completed"
    assert warming.output == []
    assert warming.usage.output_tokens == 0
    usage = real.respond("Two", instructions=instructions, max_output_tokens=4).usage
    assert usage.input_tokens_details.cached_tokens > 200


def test_instructions_and_tools_that_were_found_reach_a_responses_prompt(server):
    found = {"type": "tool_search_output", "tools": [{"type": "function", "name": "tides"}]}
    server.model.say(calling("tides"))
    response = server.respond([*HI["messages"], found], instructions="Be brief.")
    assert server.model.prompt.startswith("<bos><|turn>system\nBe brief.<turn|>")
    assert "declaration:tides" in server.model.prompt
    assert response.output[0].name == "tides"


def test_a_response_has_logprobs_and_an_encrypted_thought_only_when_they_are_wanted(server):
    for fields, alternatives, is_encrypted in [
        ({}, set(), False),
        ({"include": ["message.output_text.logprobs"]}, {0}, False),
        ({"top_logprobs": 1}, {1}, False),
        ({"include": ["reasoning.encrypted_content"]}, set(), True),
        ({"store": False}, set(), True),
    ]:
        server.model.say("<|channel>thought\nHm.<channel|>Yes<turn|>")
        thought, message = server.respond(reasoning={"effort": "low"}, **fields).output
        assert {len(each.top_logprobs) for each in message.content[0].logprobs} == alternatives
        assert bool(thought.encrypted_content) == is_encrypted
