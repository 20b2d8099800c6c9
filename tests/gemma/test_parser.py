import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.conversation import Tool
from serve_app.gemma.blank import SPECIAL_TOKENS
from serve_app.gemma.parsing.parser import Parser
from tests.support.cases import each_case, rows
from tests.support.reading import read
from tests.support.scripts import Q, call, calling

NOW = [Tool("now")]
LABELS = ["", "Thought:\n", "thought", " thought \n", "thought\r\n", "thinking\n", "thought: "]
THOUGHT = "<|channel>thought\n"


def tools_of(case):
    if "tools" in case:
        return [Tool(tool["function"]["name"], "", tool["function"]["parameters"]) for tool in case["tools"]]
    return [Tool(name) for name in re.findall(r"<\|tool_call>call:([\w.:-]+)", case["raw"])]


@each_case("outputs.jsonl")
def test_known_outputs(vocabulary, case):
    found = read(vocabulary, case["raw"], tools_of(case), case.get("thinking", True))
    expected = case["expect"]
    assert not any(token in repr(found) for token in SPECIAL_TOKENS)
    assert (found.reason == "length") == (case["kind"] == "truncated")
    if "invariants" not in expected:
        assert found.reasoning.strip() == expected["reasoning"]
        assert found.content == expected["content"]
        assert json.dumps(found.calls, sort_keys=True) == json.dumps(expected["tool_calls"], sort_keys=True)
        return
    if "no_tool_calls" in expected["invariants"]:
        assert not found.calls
    if "not_silently_empty" in expected["invariants"]:
        assert found.calls or found.content
    assert all(text in found.content for text in expected.get("content_contains", []))
    assert all(text in found.reasoning for text in expected.get("reasoning_contains", []))
    assert not any(text in found.content for text in expected.get("content_excludes", []))
    if "tool_calls_one_of" in expected:
        assert found.calls in expected["tool_calls_one_of"]


PIECES = [
    *SPECIAL_TOKENS[3:],
    "thought",
    "\n",
    " ",
    "call:now",
    "call:",
    *"{}[](),:=\"'\\",
    "a",
    "1",
    "é",
    "👩‍🔬",
    "stop",
]
SOUP = st.lists(st.sampled_from(PIECES), max_size=40).map("".join)
CUTS = st.lists(st.integers(0, 120), max_size=12)


@settings(max_examples=600)
@given(st.one_of(SOUP, st.sampled_from([case["raw"] for case in rows("outputs.jsonl")])), CUTS, st.booleans())
def test_blocks_may_split_anywhere_and_no_control_token_leaks(vocabulary, raw, cuts, thinking):
    options = {"tools": NOW, "thinking": thinking, "stop": ["stop", "é\n"]}
    whole = read(vocabulary, raw, **options)
    assert read(vocabulary, raw, cuts=cuts, **options) == whole
    assert read(vocabulary, raw, cuts=range(999), **options) == whole
    assert not any(token in repr(whole) for token in SPECIAL_TOKENS)
    everything = whole.content + whole.reasoning + json.dumps(whole.calls, ensure_ascii=False)
    everything.encode()  # This raises if a surrogate that stands in for a token has leaked.


@settings(max_examples=300)
@given(st.lists(st.integers(0, 383), max_size=60), CUTS)
def test_any_tokens_at_all_can_be_read(vocabulary, tokens, cuts):
    assert read(vocabulary, tokens, NOW) == read(vocabulary, tokens, NOW, cuts=cuts)


@given(st.text(max_size=40).filter(lambda text: "▁" not in text), st.sampled_from(["", "thought", "thought\n"]), CUTS)
def test_plain_text_is_never_changed(vocabulary, text, opening, cuts):
    tokens = vocabulary.encode([opening + text]) + vocabulary.encode_raw("<turn|>")
    assert read(vocabulary, tokens, cuts=cuts).content == opening + text


@pytest.mark.parametrize(
    ("raw", "thinking", "reasoning", "content", "calls"),
    [
        (f"{THOUGHT}Maybe {call('now')} or not.<channel|>No.<turn|>", True, "Maybe call:now{} or not.", "No.", 0),
        (f"{THOUGHT}Try {call('now')}<turn|>", True, "Try call:now{}", "", 0),
        (f"{THOUGHT}Try {call('now')}<channel|>Wait.<|tool_response>", True, "Try call:now{}", "Wait.", 1),
        (f"{THOUGHT}Try {call('now')}<channel|>{calling('now')}", True, "Try call:now{}", "", 1),
        (f"{THOUGHT}Try {calling('now')}", False, "", "", 1),
        (f"{THOUGHT}Try {call('now')}", True, "Try call:now{}", "", 0),
        (f"{THOUGHT}Half an ide", False, "", "Half an ide", 0),
        (f"{THOUGHT}Half an ide", True, "Half an ide", "", 0),
        (f"{THOUGHT}Hm.<channel|>{THOUGHT}Half an ide", False, "", "Half an ide", 0),
        ("<|channel>Half", False, "", "Half", 0),
        ("<|channel>thou", False, "", "", 0),
        ("<|channel>thou", True, "", "", 0),
        (f"thought\nHm.{calling('now')}", False, "", "thought\nHm.", 1),
        (f"\n{call('now')}\n{calling('now')}", False, "", "", 2),
        (calling("absent", f"a:{Q}b{Q}"), False, "", 'call:absent{a:"b"}', 0),
        ("<|tool_call>call:now{a:1<turn|>", False, "", "call:now{a:1", 0),
        ("<|tool_call>call:now{a:1}", False, "", "", 0),
        *((f"<|channel>{label}Hm, so.<channel|>Yes<turn|>", True, "Hm, so.", "Yes", 0) for label in LABELS),
        ("<|channel>Thinking it over.<channel|>Yes<turn|>", True, "Thinking it over.", "Yes", 0),
        ("Use call:now{} for that.<turn|>", False, "", "Use call:now{} for that.", 0),
        ("I will call:now{a", False, "", "I will call:now{a", 0),
        ("<|tool_call>call:now{a:1<tool_call|>Done (ok).<turn|>", False, "", "Done (ok).", 1),
        ("<|tool_call>call:now{a:1<tool_call|>", False, "", "", 1),
        ("<|tool_call>call:now{a:1<tool_call|>2}<tool_call|><turn|>", False, "", "call:now{a:12}", 0),
        (f"<|tool_call>call:now{{a:{Q}b}}<tool_call|>", False, "", 'call:now{a:"b}', 0),
        ("<|turn>model\nHello<turn|>", False, "", "Hello", 0),
    ],
)
def test_odd_turns(vocabulary, raw, thinking, reasoning, content, calls):
    found = read(vocabulary, raw, NOW, thinking)
    assert found.reasoning == reasoning
    assert found.content == content
    assert len(found.calls) == calls


def test_text_that_only_mentions_a_call_is_let_go_once_prose_follows(vocabulary):
    parser = Parser(vocabulary, NOW, thinking=False)
    text = 'Use call:now{a:{b:"}"}}\nfor that.\nOr not.\n'
    assert "".join(each.text for token in vocabulary.encode([text]) for each in parser.feed(token)) == text


def test_a_prompt_may_have_opened_the_thought(vocabulary):
    found = read(vocabulary, "Got it.<channel|>Sunny.<turn|>", in_thought=True)
    assert found.reasoning == "Got it."
    assert found.content == "Sunny."


def test_a_character_cut_by_the_limit_is_left_out(vocabulary):
    assert read(vocabulary, vocabulary.encode(["a渡"])[:-1]).content == "a"


@pytest.mark.parametrize(
    ("raw", "stop", "content"),
    [
        ("one two three<turn|>", ["three", "two"], "one "),
        ("aaab<turn|>", ["aab"], "a"),
        ("almost EN<turn|>", ["END"], "almost EN"),
        (f"{THOUGHT}END<channel|>Text<turn|>", ["END"], "Text"),
    ],
)
def test_stop_strings_apply_to_the_answer(vocabulary, raw, stop, content):
    assert read(vocabulary, raw, stop=stop).content == content


@pytest.mark.parametrize(
    ("raw", "reasoning", "content", "calls"),
    [
        (f"{THOUGHT}Try <|tool_call>call:now<channel|>No.<turn|>", "Try call:now", "No.", 0),
        ("<|tool_call>call:now{a:1<tool_call|><channel|>Done {}.<turn|>", "", "Done {}.", 1),
        (f"<|tool_call>call:now{{a:1}}{calling('now')}", "", "", 2),
        (f"{call('now')}Say {Q}{{}}{Q}.<turn|>", "", 'Say "{}".', 1),
        ("call:now{}<|tool_response>", "", "", 1),
        (f"<|tool_call>call:now{{a:{calling('now')}", "", "call:now{a:", 1),
        (f"<|tool_call>call:now{{a:1}}{THOUGHT}Hm.<channel|>Done.<turn|>", "Hm.", "Done.", 1),
        (f"<|tool_call>call:now{{a:{THOUGHT}Hm.<channel|> No.<turn|>", "Hm.", "call:now{a: No.", 0),
        (f"<|tool_call>call:now{{a:{THOUGHT}Hm.<channel|>{calling('now')}", "Hm.", "call:now{a:", 1),
        (f"<|tool_call>call:now{{a:{THOUGHT}Hm.<channel|>call:now{{}}<tool_call|><turn|>", "Hm.", "call:now{a:", 1),
        (f"<|tool_call>call:now{{a:{THOUGHT}Hm.<channel|>1}}<|tool_response>", "Hm.", "", 1),
        (f"<|tool_call>call:now{{a:{THOUGHT}Hm.<channel|>now<tool_call|><turn|>", "Hm.", "call:now{a:now", 0),
        (f"<|tool_call>call:now{{a:{THOUGHT}Hm.<turn|>", "Hm.", "call:now{a:", 0),
        (f"<|tool_call>call:now{{a:{THOUGHT}Hm.<channel|>It is", "Hm.", "call:now{a:It is", 0),
        (
            f"<|tool_call>call:now{{a:{THOUGHT}Hm.<channel|> Use call:now{{}}<turn|>",
            "Hm.",
            "call:now{a: Use call:now{}",
            0,
        ),
        (f"<|tool_call>call:now{{a:{THOUGHT}Hm", "Hm", "", 0),
        ("<|tool_call>a" * 20 + "<turn|>", "", "a" * 20, 0),
    ],
)
def test_where_a_call_ends_and_what_becomes_of_the_rest(vocabulary, raw, reasoning, content, calls):
    found = read(vocabulary, raw, NOW)
    assert found.reasoning == reasoning
    assert found.content == content
    assert len(found.calls) == calls
