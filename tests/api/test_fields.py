"""Fields of other servers and gateways, each by its effect."""

import asyncio
import json
import logging
import re

import pytest

from tests.support.serving import eventually, frames

HI = {"messages": [{"role": "user", "content": "Hi"}]}
PAIR = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
DECODINGS = pytest.mark.parametrize("decoding", ["diffusion", "causal"])
QUICK = {"seed": 0, "num_inference_steps": 1, "max_tokens": 400}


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


@DECODINGS
def test_min_tokens_and_ignore_eos_put_off_the_end(real, vocabulary, decoding):
    eos = vocabulary.encode_raw("<eos>")[0]
    pinned = {"vllm_xargs": {"diffusion_seed_canvas": [eos] * 8, "diffusion_pinned": [2]}}
    body = (
        HI
        | QUICK
        | {"decoding": decoding, "max_tokens": 12}
        | (pinned if decoding == "diffusion" else {"logit_bias": {eos: 100}})
    )
    variants = {}, {"min_tokens": 5}, {"ignore_eos": True}
    plain, longer, endless = (real.post("/chat", body | each).json()["usage"]["completion_tokens"] for each in variants)
    assert (plain, longer, endless) == ((3, 12, 12) if decoding == "diffusion" else (1, 6, 12))


def test_a_stop_string_waits_for_min_tokens(server):
    server.model.say("x.x.x.x.<turn|>")
    assert answer(server.post("/chat", HI | {"stop": ".", "min_tokens": 4}).json()) == "x.x.x"


def test_usage_in_every_chunk_and_without_padding(server):
    server.model.say("12345678<pad><pad>9<turn|>")
    chunks = frames(server.post("/chat", HI | {"stream": True, "stream_options": {"continuous_usage_stats": True}}))
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert (counts == sorted(counts), counts[0], counts[-1]) == (True, 5, 10)


@pytest.mark.parametrize(("path", "body"), [("/chat", HI), ("/v1/completions", {"prompt": "a"})])
def test_no_chunk_comes_before_the_first_block(start, path, body):
    server, gate = start(keep_alive_s=0.05), asyncio.Event()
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
    call, output = (
        {"type": "function_call", "call_id": "c", "name": "f"},
        {"type": "function_call_output", "call_id": "c"},
    )
    called = {"role": "assistant", "tool_calls": [{"id": "c", "name": "f"}]}
    for path, body, expected in [
        ("/chat", HI | {"response_format": {"type": "json_schema", "json_schema": form}}, "A tide table"),
        ("/v1/responses", {"input": "Hi", "text": {"format": form}}, "A tide table"),
        ("/chat", HI | {"tools": [tool]}, '{"port": "Cork"}'),
        ("/v1/messages", HI | {"tools": [tool], "max_tokens": 9}, '{"port": "Cork"}'),
        ("/v1/responses", {"input": [call, output | {"output": "No", "status": "failed"}]}, "response:f{error:"),
        ("/chat", {"messages": [called, {"role": "tool", "content": "No", "status": "error"}]}, "response:f{error:"),
    ]:
        server.post(path, body)
        assert expected in server.model.prompt


def test_an_unknown_field_is_logged_once_as_text(server, caplog):
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            server.post("/chat", HI | {"mirostat\n": 2, "max_denoising_steps": 3})
        eventually(lambda: len(server.exchanges) == 2)
    assert re.findall("unknown field (.*),", caplog.text) == [r"'mirostat\n'"]
