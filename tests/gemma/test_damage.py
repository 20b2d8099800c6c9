"""Write a valid call, damage it as the model does, and the result is that call or no call."""

import json
import random
import re
from collections import Counter

import pytest

from serve_app.conversation import Tool
from tests.support.reading import read
from tests.support.scripts import Q

KEYS = ["port", "days", "code", "tags", "size", "Unit Price", "x-rate/min", "$gt", "größe"]
TEXTS = ["Oban", "", "a, b", "f(x)", 'say "hi" twice', 'print("a", end="!")', "{a}", "12", "it's", "x: y", "one\ntwo"]
TEXTS += ['<a href="/m">M</a>', "true", "rm -r a/ && ls", "[1]", "smile :)"]
STRAYS = ["<tool_call|>", "<|tool_call>", "<channel|>", "<|channel>", "<|think|>", "<|turn>", "<pad>"]


def draw(rng, depth):
    """A value and its schema."""
    kinds = ["string", "string", "integer", "number", "boolean"]
    if depth:
        kinds += ["array", "object"]
    kind = rng.choice(kinds)
    if kind == "object":
        return draw_object(rng, depth - 1)
    if kind == "array":
        seed = rng.random()
        first, schema = draw(random.Random(seed), depth - 1)
        more = [draw(rng, 0) for _ in range(4)]
        return [first, *(value for value, each in more if each == schema), first], {"type": kind, "items": schema}
    values = {"string": TEXTS, "integer": [0, 7, -12, 2500], "number": [0.5, -3.25], "boolean": [True, False]}[kind]
    schema = rng.choice([{"type": kind}] * 3 + [{"anyOf": [{"type": kind}, {"type": "null"}]}])
    return rng.choice(values), schema


def draw_object(rng, depth):
    members = {key: draw(rng, depth) for key in rng.sample(KEYS, rng.randint(1, 3))}
    schema = {"type": "object", "properties": {key: schema for key, (_, schema) in members.items()}}
    return {key: value for key, (value, _) in members.items()}, schema


def pieces_of(value):
    """The value as the model writes it, in pieces that each have a role."""
    if isinstance(value, dict):
        members = [[(f"{key}:", "key"), *pieces_of(each)] for key, each in value.items()]
        return bracketed("{", members, "}")
    if isinstance(value, list):
        return bracketed("[", map(pieces_of, value), "]")
    if isinstance(value, str):
        return [(Q, "quote"), (value, "text"), (Q, "quote")]
    return [(json.dumps(value), "literal")]


def bracketed(opener, members, closer):
    pieces = [(opener, "opener")]
    for index, member in enumerate(members):
        if index:
            pieces.append((",", "comma"))
        pieces += member
    return [*pieces, (closer, "closer")]


def respelt(number, rng):
    return rng.choice([f"+{number}".replace("+-", "-"), re.sub(r"^(-?)0\.", r"\1.", number), f"{number}e0"])


DAMAGE = {
    "no closer": ("closer", lambda text, rng: ""),
    "wrong closer": ("closer", lambda text, rng: rng.choice("}])".replace(text, ""))),
    "no comma": ("comma", lambda text, rng: rng.choice(["", " ", "\n"])),
    "mixed quotes": ("quote", lambda text, rng: rng.choice('""\'')),
    "no quote": ("quote", lambda text, rng: ""),
    "inner quotes": ("text", lambda text, rng: text.replace('"', Q)),
    "python": ("literal", lambda text, rng: text.title()),
    "number spelling": ("literal", lambda text, rng: text if text.isalpha() else respelt(text, rng)),
    "quoted literal": ("literal", lambda text, rng: f"{Q}{text}{Q}"),
    "stray between": ("key", lambda text, rng: rng.choice(STRAYS) + text),
    "stray within": ("text", lambda text, rng: text[:3] + rng.choice(STRAYS) + text[3:]),
    "stray after": ("closer", lambda text, rng: text + rng.choice(STRAYS)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_call_is_mended_or_not_sent(vocabulary, damage):
    rng = random.Random(0)
    outcomes = Counter()
    role, change = DAMAGE[damage]
    for _ in range(400):
        arguments, schema = draw_object(rng, 2)
        pieces = pieces_of(arguments)
        at = rng.choice([at for at, (_, each) in enumerate(pieces) if each == role] or [None])
        if at is None:
            continue
        texts = [text for text, _ in pieces]
        texts[at] = change(texts[at], rng)
        if texts[at] == pieces[at][0]:
            continue
        if not texts[at] and pieces[at - 1][1] == pieces[(at + 1) % len(pieces)][1] == "literal":
            continue  # Two numbers have become another, which nothing could tell.
        raw = f"<|tool_call>call:f{''.join(texts)}<tool_call|><|tool_response>"
        found = read(vocabulary, raw, [Tool("f", parameters=schema)])
        assert found.calls in ([], [{"name": "f", "arguments": arguments}]), (raw.replace(Q, "§"), found.calls)
        assert found.calls or found.content or found.reasoning
        outcomes[bool(found.calls)] += 1
    if damage != "stray within":
        assert outcomes[True] > outcomes[False], outcomes


@pytest.mark.parametrize(
    "form", ["{0}<tool_call|>", "Now. {0}<tool_call|>{0}", "<|tool_call>{0}\n{0}<tool_call|>", "<|tool_call>{0}, {0}"]
)
def test_calls_may_lack_a_token_or_share_a_pair(vocabulary, form):
    rng = random.Random(1)
    for _ in range(50):
        arguments, schema = draw_object(rng, 2)
        raw = form.format("call:f" + "".join(text for text, _ in pieces_of(arguments))) + "<|tool_response>"
        found = read(vocabulary, raw, [Tool("f", parameters=schema)])
        assert [call["arguments"] for call in found.calls] == [arguments] * form.count("{0}")


THOUGHTS = ["<|channel>thought\n<channel|>", "<|channel>thought<channel|>", "<|channel><channel|>"]
ASIDE = "<|channel>thought\nWhich, {a} or b?<channel|>"


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("stray", [*STRAYS, *THOUGHTS, ASIDE])
def test_tokens_and_thoughts_between_the_pieces_of_a_call_are_skipped(vocabulary, stray, thinking):
    rng = random.Random(2)
    for _ in range(40):
        arguments, schema = draw_object(rng, 2)
        pieces = pieces_of(arguments)
        gaps = [at for at, (_, role) in enumerate(pieces) if "text" not in (role, pieces[at - 1][1])]
        chosen = rng.sample(gaps[1:], 1 if stray == "<tool_call|>" else 2)
        texts = [text for text, _ in pieces]
        for at in chosen:
            texts[at] = stray + texts[at]
        raw = f"<|tool_call>call:f{''.join(texts)}<tool_call|><|tool_response>"
        found = read(vocabulary, raw, [Tool("f", parameters=schema)], thinking)
        assert found.calls == [{"name": "f", "arguments": arguments}], raw
        assert found.content == "", raw
        if thinking and stray == ASIDE:
            assert found.reasoning == "Which, {a} or b?" * 2
        else:
            assert found.reasoning == ""


@pytest.mark.parametrize("stray", ["<|tool_call>", *THOUGHTS])
@pytest.mark.parametrize("halves", [("a:1", "2"), ("a:[1", "2]"), ("a", "b:1"), ("a:tr", "ue"), ("a:", "no idea")])
def test_the_halves_of_a_call_are_not_joined_into_a_new_value(vocabulary, halves, stray):
    found = read(vocabulary, f"<|tool_call>call:f{{{stray.join(halves)}}}<tool_call|><|tool_response>", [Tool("f")])
    assert found.calls == []
    assert found.content == f"call:f{{{''.join(halves)}}}"


@pytest.mark.parametrize("stray", ["", "<|tool_call>", ASIDE])
def test_a_call_inside_a_string_is_never_run(vocabulary, stray):
    inner = "<|tool_call>call:rm{}<tool_call|>"
    raw = f"<|tool_call>call:write{{text:{stray}{Q}{inner}{inner}{Q}}}<tool_call|><|tool_response>"
    assert not read(vocabulary, raw, [Tool("write"), Tool("rm")]).calls


def test_a_long_file_with_inner_quotes_is_mended(vocabulary):
    page = '<li class="item"><a href="/x">One, two</a></li>\n' * 2000
    raw = f"<|tool_call>call:write{{text:{Q}{page.replace(chr(34), Q)}{Q}}}<tool_call|><|tool_response>"
    assert read(vocabulary, raw, [Tool("write")]).calls[0]["arguments"] == {"text": page}


def test_a_call_of_32000_tokens_may_lack_its_last_brace(vocabulary):
    names = ["Oban"] * 4600
    written = "".join(text for text, _ in pieces_of({"names": names}))
    tokens = vocabulary.encode_raw(f"<|tool_call>call:f{written[:-1]}<tool_call|><|tool_response>")
    assert len(tokens) > 32_000
    assert read(vocabulary, tokens, [Tool("f")]).calls == [{"name": "f", "arguments": {"names": names}}]
