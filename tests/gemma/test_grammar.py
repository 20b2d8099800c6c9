"""Grammars as the engine follows them."""

import json
from dataclasses import replace

import jsonschema
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from serve_app.blocks import Job, Sampling
from serve_app.conversation import Conversation, InputGrammar, Tool, ToolChoice
from serve_app.engine.decoding.grammar import Grammars
from serve_app.engine.decoding.writer import MAX_REPAIRS, Writer
from serve_app.errors import InvalidRequest
from serve_app.gemma.grammar import constrain
from tests.support.checkpoints import CANVAS
from tests.support.driving import core_of, prompt_of, run_alone
from tests.support.reading import read
from tests.support.schemas import OBJECT_SCHEMAS
from tests.support.scripts import Q, call, calling


def obj(required=None, closed=True, **properties):
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties if required is None else required),
    }
    return schema | ({"additionalProperties": False} if closed else {})


def forcing(schema, **fields):
    return Conversation([], [Tool("f", parameters=schema, strict=True)], tool_choice=ToolChoice("required"), **fields)


def answering(schema, **fields):
    return Conversation([], answer_schema=schema, **fields)


class Rig:
    def __init__(self, model, vocabulary):
        self.model, self.vocabulary = model, vocabulary
        self.grammars = Grammars(model.tokenizer_file, len(model.weights.embedding), model.denoising.stop_tokens)

    def constraint(self, conversation, in_thought=False):
        return constrain(conversation, in_thought, self.vocabulary, self.model.denoising.stop_tokens)

    def accepts(self, conversation, raw, in_thought=False):
        tokens = self.vocabulary.encode_raw(raw)
        return self.grammars.matcher(self.constraint(conversation, in_thought), []).accept(tokens) == len(tokens)

    def write(self, conversation, raw, limit=3000):
        """A model that says `raw`, position by position, whatever the repairs have put before."""
        constraint, script = self.constraint(conversation), self.vocabulary.encode_raw(raw)
        stop = self.vocabulary.encode_raw("<turn|>")
        head = type("OneHot", (), {"logits": staticmethod(torch.clone)})
        writer = Writer(
            Job([], limit, constraint=constraint), self.model.denoising, head, self.grammars.matcher(constraint, [])
        )
        self.repairs = 0
        while not writer.finish:
            width = 1 if writer.left_to_right else CANVAS
            proposal = (script[len(writer.tokens) :] + stop * width)[:width]
            if writer.write(proposal, torch.eye(len(self.model.weights.embedding))[proposal]):
                self.repairs += writer.block.repairs
                writer.block = type(writer.block)()
        return writer.tokens

    def value(self, conversation, tokens):
        """None if the limit cut it."""
        found = read(self.vocabulary, tokens, conversation.tools, conversation.thinking, thoughts_may_call=False)
        if found.reason == "length":
            return None
        return found.calls[0]["arguments"] if conversation.tools else json.loads(found.content)


@pytest.fixture(scope="module")
def rig(tiny, vocabulary):
    return Rig(tiny, vocabulary)


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TREE = obj(["n"], n=INTEGER, kids={"type": "array", "items": {"$ref": "#"}})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            obj(a=INTEGER, b=STRING),
            ["a:1,b:§x§", "b:§§,a:-3", "\n  §a§: 1,\n  b: §}§\n"],
            ["a:1", "a:1,a:1,b:§§", "a:1.5,b:§§"],
        ),
        (obj([], a=INTEGER), ["", "a:1"], ["a:1,", "b:1", " " * 200]),
        (obj(["a"], False, a=INTEGER), ["z:[1,{y:null}],a:1", "a:1,§x y§:true"], ["z:1", "a:1,a:§x§", "a:1,§a§:§x§"]),
        ({"additionalProperties": INTEGER}, ["x:1,y:2"], ["x:true"]),
        (obj(a={"enum": ["x", 2, None, [1]]}), ["a:§x§", "a:2", "a:null", "a:[1]"], ["a:§y§", "a:x"]),
        (obj(a={"type": "string", "enum": ["x", 2]}), ["a:§x§"], ["a:2"]),
        (obj(a={"const": {"k": True}}), ["a:{k:true}"], ["a:{}"]),
        (obj(a={"anyOf": [STRING, {"type": "null"}]}), ["a:null", "a:§§"], ["a:1"]),
        (obj(a={"type": "integer", "minimum": 3, "exclusiveMaximum": 12}), ["a:3", "a:11"], ["a:2", "a:12"]),
        (obj(a={"type": "number", "maximum": 0.5}), ["a:0.25", "a:-7"], ["a:0.75"]),
        (obj(a={"allOf": [INTEGER, {"minimum": 1}, {"minimum": 5}]}), ["a:5"], ["a:4"]),
        (obj(a=STRING | {"minLength": 2, "maxLength": 3}), ["a:§éé§"], ["a:§é§", "a:§abcd§"]),
        (obj(a=STRING | {"pattern": r"^\d+/x$|z"}), ["a:§12/x§", "a:§azb§"], ["a:§12/xy§", "a:§§"]),
        (obj(a=STRING | {"pattern": r"(^a$|^b)"}), ["a:§a§", "a:§bc§"], ["a:§ac§"]),
        (obj(a=STRING | {"pattern": r"^[\s\S]{0,3}$"}), ['a:§\n"§'], ["a:§abcd§"]),
        (obj(a=STRING | {"format": "date"}), ["a:§2024-02-29§"], ["a:§2023-02-29§"]),
        (
            obj(a={"items": INTEGER, "type": "array", "minItems": 2, "maxItems": 3}),
            ["a:[1, 2]", "a:[1,2,3]"],
            ["a:[1]", "a:[1,2,3,4]"],
        ),
        (
            obj(a={"type": "array", "prefixItems": [INTEGER, STRING], "items": False}),
            ["a:[]", "a:[1,§§]"],
            ["a:[§§]", "a:[1,§§,1]"],
        ),
        (TREE, ["kids:[{n:2,kids:[]}],n:1"], ["n:1,kids:[{}]"]),
        ({"oneOf": [obj(k={"const": 1}, a=INTEGER), obj(k={"const": 2})]}, ["a:1,k:1", "k:2"], ["k:1"]),
        (obj(["k69"], **{f"k{n:02}": INTEGER for n in range(70)}), ["k69:1", "k03:1,k69:2"], ["k03:1"]),
    ],
)
def test_arguments_follow_their_schema_in_any_order(rig, schema, good, bad):
    verdicts = {text: rig.accepts(forcing(schema), calling("f", text.replace("§", Q))) for text in good + bad}
    assert verdicts == dict.fromkeys(good, True) | dict.fromkeys(bad, False)


@pytest.mark.parametrize(
    ("part", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": STRING}, "not"),
        ({"type": "string", "pattern": "(?=a)"}, "pattern"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum|Unsatisfiable"),
        ({"type": "text"}, "type"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(rig, part, keyword):
    for conversation in (forcing(obj(a=part)), answering(obj(a=part))):
        with pytest.raises(InvalidRequest, match=keyword):
            rig.constraint(conversation)


def test_a_tool_that_is_not_strict_is_held_to_what_can_be_enforced(rig):
    loose = replace(forcing({}), tools=[Tool("f", parameters=obj(a={"type": "array", "uniqueItems": True}))])
    assert rig.accepts(loose, calling("f", "a:[1,1]"))
    assert not rig.accepts(loose, calling("f", "a:1"))


def test_beside_strict_tools_text_and_thoughts_are_free(rig):
    auto = replace(forcing(obj(a=INTEGER)), tool_choice=ToolChoice())
    assert rig.accepts(auto, f"<|channel>thought\n<channel|>Say {Q}hi{Q}.<turn|>")
    assert rig.accepts(auto, "Now." + call("f", "a:1") + calling("f", "a:2"))
    assert not rig.accepts(auto, calling("f", "a:true"))
    assert rig.constraint(replace(auto, tools=[Tool("f")])) is None


def test_a_schema_may_come_with_tools_and_thinking(rig):
    both = answering(obj(a=INTEGER), tools=[Tool("f")], thinking=True)
    assert rig.accepts(both, f'<|channel>thought\nAny {call("g")} text<channel|>\n{{"a": 1}}<turn|>')
    assert rig.accepts(both, "Hm<channel|>" + calling("f", "x:1"), in_thought=True)
    assert not rig.accepts(both, "Hello<turn|>")


@pytest.mark.parametrize(
    "grammar", [InputGrammar("regex", r"\d+/\d+"), InputGrammar("lark", 'start: N "/" N\nN: /\\d+/')]
)
def test_a_free_text_tool_follows_its_grammar(rig, grammar):
    conversation = replace(forcing({}), tools=[Tool.free_text("f", "", grammar)])
    assert rig.accepts(conversation, calling("f", f"input:{Q}1/22{Q}"))
    assert rig.value(conversation, rig.write(conversation, f"<|tool_call>call:f{{input:{Q}7")) == {"input": "7/0"}
    with pytest.raises(InvalidRequest, match="grammar of 'f'"):
        rig.constraint(replace(conversation, tools=[Tool.free_text("f", "", replace(grammar, definition="(("))]))


@pytest.mark.parametrize(
    ("conversation", "raw"),
    [
        (answering(obj(a=INTEGER, b=STRING)), '{\n  "a": 1,\n  "b": "é\\n"\n}\n<turn|>'),
        (forcing(obj(b=STRING, a=INTEGER)), call("f", f"a:1,b:{Q}x{Q}") + calling("f", f"a:2,b:{Q}{Q}")),
    ],
)
def test_valid_output_comes_through_unchanged(rig, conversation, raw):
    assert rig.vocabulary.spell(rig.write(conversation, raw)) == raw
    assert rig.repairs == 0


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (obj(["z"], False, a=STRING, long_name=STRING, z=INTEGER), {"z": 0}),
        (obj(a={"enum": ["a long one", "b"]}, b={"type": "boolean"}), {"a": "b", "b": True}),
        (obj(a={"type": "array", "items": INTEGER, "minItems": 3}), {"a": [0, 1, 2]}),
        (obj(a=STRING | {"pattern": "^a*b$"}), {"a": "b"}),
        (obj(a=STRING | {"minLength": 3}), {"a": "000"}),
        (obj(a=STRING | {"pattern": r"v\d-.*\.json$"}), {"a": "v0-.json"}),
        (obj(a={"anyOf": [{"$ref": "#"}, {"type": "null"}]}), {"a": None}),
        (TREE, {"n": 0}),
    ],
)
def test_a_model_that_stops_too_soon_gets_the_shortest_ending(rig, schema, expected):
    for conversation in (answering(schema), forcing(schema)):
        assert rig.value(conversation, rig.write(conversation, "")) == expected


def test_an_ending_keeps_what_was_said(rig):
    conversation = answering(obj(a={"type": "array", "items": STRING}, b=INTEGER))
    assert rig.value(conversation, rig.write(conversation, '{"a": ["x", "te')) == {"a": ["x", "te"], "b": 0}


def test_a_stop_within_a_thought_closes_it_and_lets_the_model_answer(rig):
    conversation = answering(obj(a=INTEGER), thinking=True)
    tokens = rig.write(conversation, '<|channel>thought\nHm<turn|>{"a": 7}<turn|>')
    assert rig.vocabulary.spell(tokens) == '<|channel>thought\nHm<channel|>{"a": 7}<turn|>'


RESISTANCE = [
    "",
    "```json\n{}\n```",
    "I will not answer in that form.",
    '{"a": [[[{"zz": 1e',
    f"{{{{,,{Q}]]<tool_call|>" * 3,
    " " * 300,
]


def usable(rig, conversation):
    try:
        return rig.constraint(conversation)
    except InvalidRequest:
        return None


@settings(max_examples=150)
@given(OBJECT_SCHEMAS, st.sampled_from([answering, forcing]), st.sampled_from(RESISTANCE))
def test_a_model_that_resists_still_meets_the_schema(rig, schema, demand, raw):
    conversation = demand(schema)
    assume(usable(rig, conversation))
    value = rig.value(conversation, rig.write(conversation, raw))
    assert value is not None
    jsonschema.validate(value, schema)


def test_a_random_model_meets_the_schema_or_is_cut(rig, tiny):
    # Many stop tokens, so that it often wants to stop. They are bytes that no schema here needs.
    stops = (*tiny.denoising.stop_tokens, *(rig.vocabulary.encode([chr(code)])[0] for code in range(14, 32)))
    eager = Rig(replace(tiny, denoising=replace(tiny.denoising, stop_tokens=stops)), rig.vocabulary)
    core, ended = core_of(eager.model, stops=True), []

    @settings(max_examples=40)
    @given(OBJECT_SCHEMAS, st.sampled_from([answering, forcing]), st.integers(0, 99))
    def check(schema, demand, seed):
        constraint = usable(eager, demand(schema))
        assume(constraint)
        run = run_alone(core, Job(prompt_of(5, seed), 150, Sampling(seed=seed, max_steps=1), constraint=constraint))
        assert run.error is None
        assert all(block.steps <= MAX_REPAIRS + CANVAS for block in run.blocks)
        if run.blocks[-1].finish == "stop":
            ended.append(schema)
            jsonschema.validate(rig.value(demand(schema), [*run.tokens[:-1], stops[0]]), schema)

    check()
    assert len(ended) >= 10


def test_a_job_that_takes_over_follows_the_grammar_from_where_it_was(rig, tiny):
    constraint = rig.constraint(forcing(obj(a=STRING | {"pattern": "^[a-f]{30}$"}, b=INTEGER)))
    job, core = Job(prompt_of(5), 60, Sampling(seed=1, max_steps=2), constraint=constraint), core_of(tiny, stops=True)
    whole = run_alone(core, job)
    done = whole.blocks[0].tokens + whole.blocks[1].tokens
    rest = run_alone(core, replace(job, tokens=job.tokens + done, max_tokens=60 - len(done), produced=len(done)))
    assert done + rest.tokens == whole.tokens
    assert whole.blocks[2].repairs > 0


def test_the_published_tokenizer_follows_a_grammar(published_folder, published_vocabulary):
    stops = (1, 106, 50)
    constraint = constrain(forcing(obj(port=STRING, days=INTEGER)), False, published_vocabulary, stops)
    grammars = Grammars(published_folder / "tokenizer.json", 262144, stops)
    tokens = published_vocabulary.encode_raw(calling("f", f"days:12,port:{Q}Cork, Éire{Q}"))
    assert tokens[: len(constraint.opening)] == list(constraint.opening)
    assert grammars.matcher(constraint, []).accept(tokens) == len(tokens)
    ending = grammars.matcher(constraint, list(constraint.opening)).wind_up(50)
    assert published_vocabulary.spell(ending) == f"days:0,port:{Q}{Q}}}<tool_call|><|tool_response>"


def test_an_agents_whole_catalogue_can_be_enforced(published_folder, published_vocabulary):
    odd = {"pattern": r"^[\s\S]{0,300}$", "type": "string"}, {"type": "integer", "minimum": 0, "maximum": 2**53 - 1}
    schema = obj(["k0"], **{f"k{n}": odd[n % 2] for n in range(64)})
    tools = [Tool(f"mcp__port__tool-{n}", parameters=schema if n == 7 else TREE, strict=True) for n in range(300)]
    stops = (1, 106, 50)
    constraint = constrain(Conversation([], tools), False, published_vocabulary, stops)
    arguments = ",".join(f"k{n}:{n if n % 2 else Q + 'some words ' * 20 + Q}" for n in reversed(range(64)))
    tokens = published_vocabulary.encode_raw("Calling." + calling("mcp__port__tool-7", arguments))
    matcher = Grammars(published_folder / "tokenizer.json", 262144, stops).matcher(constraint, tokens[:9])
    done = 9
    for end in range(40, len(tokens), 400):
        assert matcher.accept(tokens[done:end]) == end - done
        assert matcher._matcher.compute_logit_bias()[tokens[end]]
        done = end
    assert matcher.accept(tokens[done:]) == len(tokens) - done
