"""Grammars as the engine follows them."""

import json
import random
from contextlib import suppress
from dataclasses import replace

import jsonschema
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from serve_app.conversation import Conversation, TextGrammar, Tool, ToolCall, ToolChoice
from serve_app.engine.decoding.grammar import Grammars
from serve_app.engine.decoding.writer import MAX_REPAIRS, Writer
from serve_app.errors import IncompleteOutput, InvalidRequest
from serve_app.gemma.constraints.grammar import constrain
from serve_app.gemma.prompt.values import write_value
from serve_app.jobs import Job, SamplingParams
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
        self.model = model
        self.vocabulary = vocabulary
        self.grammars = Grammars(model.tokenizer_file, len(model.weights.embedding), model.denoising.stop_tokens)

    def constraint(self, conversation, in_thought=False):
        output_spec = self.output_spec(conversation, in_thought)
        return output_spec and output_spec.constraint

    def output_spec(self, conversation, in_thought=False):
        return constrain(conversation, in_thought, self.vocabulary, self.model.denoising.stop_tokens)

    def accepts(self, conversation, raw, in_thought=False):
        tokens = self.vocabulary.encode_raw(raw)
        return self.grammars.matcher(self.constraint(conversation, in_thought), []).accept(tokens) == len(tokens)

    def write(self, conversation, raw, limit=3000):
        """A model that says `raw`, position by position, whatever the repairs have put before."""
        constraint = self.constraint(conversation)
        script = self.vocabulary.encode_raw(raw)
        stop = self.vocabulary.encode_raw("<turn|>")
        head = type("OneHot", (), {"logits": staticmethod(torch.clone)})
        writer = Writer(
            Job([], limit, constraint=constraint), self.model.denoising, head, self.grammars.matcher(constraint, [])
        )
        self.repairs = self.endings = 0
        while not writer.finish:
            width = 1 if writer.left_to_right else CANVAS
            proposal = (script[len(writer.tokens) :] + stop * width)[:width]
            if writer.write(proposal, torch.eye(len(self.model.weights.embedding))[proposal]):
                self.repairs += writer.block.repairs
                self.endings += writer.block.endings
                writer.block = type(writer.block)()
        return writer.tokens

    def value(self, conversation, tokens):
        """None if the limit cut it."""
        found = read(self.vocabulary, tokens, conversation.tools, conversation.thinking, calls_are_free=False)
        if found.reason == "length":
            return None
        return found.calls[0]["arguments"] if conversation.tools else json.loads(found.content)


@pytest.fixture(scope="module")
def rig(tiny, vocabulary):
    return Rig(tiny, vocabulary)


STRING = {"type": "string"}
INTEGER = {"type": "integer"}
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
        ({"type": "string", "pattern": "(a"}, "pattern"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ({"type": "text"}, "type"),
        ({"$ref": "other.json"}, "ref"),
    ],
)
def test_what_is_malformed_is_refused_by_name_unless_its_tool_is_not_strict(rig, part, keyword):
    for conversation in (forcing(obj(a=part)), answering(obj(a=part))):
        with pytest.raises(InvalidRequest, match=keyword):
            rig.constraint(conversation)
    loose = replace(forcing({}), tools=[Tool("f", parameters=obj(a=part, b=INTEGER))])
    assert [rig.accepts(loose, calling("f", f"a:{Q}{Q},b:{b}")) for b in ("1", "true")] == [True, False]


def written(conversation, value):
    if not conversation.tools:
        return json.dumps(value) + "<turn|>"
    return calling("f", "".join(piece if isinstance(piece, str) else Q for piece in write_value(value))[1:-1])


LIST = {"type": "array", "items": INTEGER}
IF_COLD = obj([], c=INTEGER, d=INTEGER) | {"if": {"required": ["c"]}, "then": {"required": ["d"]}}


@pytest.mark.parametrize(
    ("part", "good", "masked", "missed", "keyword"),
    [
        (STRING | {"nullable": True}, [None, "null"], [0], None, None),
        ({"type": "INTEGER", "enum": [1], "nullable": True}, [None, 1], [2], None, None),
        ({"allOf": [obj(b=INTEGER)], "nullable": True}, [None, {"b": 1}], [{}], None, None),
        (
            {"type": "array", "items": [INTEGER, STRING], "additionalItems": False},
            [[1, "a"]],
            [["a"], [1, "", 1]],
            None,
            None,
        ),
        (
            {"type": "object", "required": None, "properties": {"b": STRING | {"enum": None}}},
            [{}],
            [{"b": 1}],
            None,
            None,
        ),
        ({"type": "object", "properties": {"b": INTEGER | {"required": True}}}, [{"b": 1}], [{}], None, None),
        (INTEGER | {"minimum": 0, "exclusiveMinimum": True}, [1], [0], None, None),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1], [0.5], 2**63, "maximum"),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, [0.5], [-1], None, None),
        ({"type": "number", "multipleOf": 0.1}, [0.3], [0.35], None, None),
        (STRING | {"pattern": r"^(?=.*\d)[A-Z\d]{2}$"}, ["A1"], ["a1", "A11"], "AB", "pattern"),
        (STRING | {"pattern": r"^(.)\1$", "maxLength": 2}, ["aa"], ["aaa"], "ab", "pattern"),
        ({"type": "number"}, [1e300, 1e-300], [""], None, None),
        ({"enum": [1.0, 2.5]}, [1, 2.5], [2], None, None),
        ({"type": "array", "prefixItems": [INTEGER, False]}, [[1]], [[1, 1]], None, None),
        (obj([], b={"enum": []}), [{}], [{"b": 1}], None, None),
        (obj(b=INTEGER | {"$anchor": "b"}, c={"$ref": "#b"}), [{"b": 1, "c": 2}], [{"b": 1, "c": ""}], None, None),
        (
            obj(b=INTEGER, c={"$ref": "it#/properties/b"}) | {"$id": "it"},
            [{"b": 1, "c": 2}],
            [{"b": 1, "c": ""}],
            None,
            None,
        ),
        (LIST | {"uniqueItems": True}, [[1, 2]], [["a"]], [1, 1], "uniqueItems"),
        ({"type": "object", "propertyNames": {"enum": ["b"]}}, [{"b": 1}], [{"c": 1}], None, None),
        ({"type": "object", "propertyNames": {"pattern": "^b"}}, [{"b": 1}], [1], {"c": 1}, "propertyNames"),
        (obj() | {"patternProperties": {"^b": INTEGER}}, [{"b1": 1}], [{"b": ""}], {"c": 1}, "additionalProperties"),
        (IF_COLD, [{"d": 1, "c": 1}], [{"c": ""}], {"c": 1}, "if"),
        (obj([], c=INTEGER, d=INTEGER) | {"dependencies": {"c": ["d"]}}, [{}], [1], {"c": 1}, "dependentRequired"),
        (STRING | {"not": {"const": "off"}}, ["on"], [1], "off", "not"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, [0.5], [""], 1, "oneOf"),
    ],
)
def test_the_grammar_enforces_what_it_can_and_the_validator_the_rest(rig, part, good, masked, missed, keyword):
    for conversation in (forcing(obj(a=part, z=INTEGER)), answering(obj(a=part, z=INTEGER))):
        output_spec = rig.output_spec(conversation)

        def miss(value):
            whole = {"a": value, "z": 1}
            assert rig.value(conversation, written(conversation, whole)) == whole  # noqa: B023
            return output_spec.miss_in_call(ToolCall("f", whole)) or output_spec.miss_in_answer(json.dumps(whole))  # noqa: B023

        values = [{"z": 1, "a": each} for each in good + masked] + [{"a": good[0], "z": ""}]
        verdicts = [rig.accepts(conversation, written(conversation, each)) for each in values]
        assert verdicts == [True] * len(good) + [False] * (len(masked) + 1)
        assert not any(map(miss, good))
        assert keyword is None or keyword in miss(missed)
        assert not output_spec.exact or keyword in (None, "maximum")


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (obj([], **{f"key{n}": STRING for n in range(340)}), {"key300": "a", "key7": "b", "key101": ""}),
        (obj(**{f"key{n:02}": INTEGER for n in range(70)}), {f"key{n:02}": n for n in range(70)}),
        (
            obj(a={"anyOf": [obj([], **{f"f{m}_{n}": STRING for n in range(20)}) for m in range(20)]}),
            {"a": {"f13_9": "a", "f13_2": "b"}},
        ),
        (obj(a={"enum": [f"name {n}" for n in range(5000)]}), {"a": "name 4321"}),
    ],
    ids=["340 optional", "70 required", "20 by 20", "5000 names"],
)
def test_wide_schemas(rig, schema, value):
    for conversation in (forcing(schema), answering(schema)):
        tokens = rig.vocabulary.encode_raw(written(conversation, value))
        assert len(rig.grammars.matcher(rig.constraint(conversation), []).masks_along(tokens[:-1])) == len(tokens)
        assert rig.value(conversation, rig.write(conversation, written(conversation, value))) == value


def test_a_schema_may_narrow_a_recursive_property_of_its_base(rig):
    base = obj([], False, next={"$ref": "#/$defs/base"}, x=INTEGER)
    schema = {"allOf": [{"$ref": "#/$defs/base"}, {"properties": {"next": {"$ref": "#"}}}], "$defs": {"base": base}}
    verdicts = [rig.accepts(answering(schema), f'{{"next": {{"next": {{"x": {x}}}}}}}<turn|>') for x in ("1", "true")]
    assert verdicts == [True, False]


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
    "grammar", [TextGrammar("regex", r"\d+/\d+"), TextGrammar("lark", 'start: N "/" N\nN: /\\d+/')]
)
def test_a_free_text_tool_follows_its_grammar(rig, grammar):
    conversation = replace(forcing({}), tools=[Tool.free_text("f", "", grammar)])
    assert rig.accepts(conversation, calling("f", f"input:{Q}1/22{Q}"))
    assert not rig.accepts(conversation, calling("f", f"input:{Q}7{Q}"))
    with pytest.raises(InvalidRequest, match="grammar of 'f'"):
        rig.constraint(replace(conversation, tools=[Tool.free_text("f", "", replace(grammar, definition="(("))]))


@pytest.mark.parametrize(
    ("conversation", "raw"),
    [
        (answering(obj(a=INTEGER, b=STRING)), '{\n  "a": 1,\n  "b": "é\\n"\n}\n<turn|>'),
        (answering(obj(a=INTEGER, é={"enum": ["é"]})), '{"\\u00e9" : "é", "a": -1}<turn|>'),
        (forcing(obj(b=STRING, a=INTEGER)), call("f", f"a:1,b:{Q}x{Q}") + calling("f", f"a:2,b:{Q}{Q}")),
    ],
)
def test_valid_output_comes_through_unchanged(rig, conversation, raw):
    assert rig.vocabulary.spell(rig.write(conversation, raw)) == raw
    assert rig.repairs == 0


PRICE = obj(sku=STRING, mode={"enum": ["delete", "update"]}, price={"type": "number"})
LIST = {"type": "array", "items": STRING}


@pytest.mark.parametrize(
    ("conversation", "raw", "closing"),
    [
        (answering(obj(a=LIST)), '{"a": ["x", "te', '"]}'),
        (answering(obj(a=LIST)), '{"a": ["x"', "]}"),
        (answering(obj(["a"], a=INTEGER, b=STRING)), '{"a": 12', "}"),
        (answering(obj(a=STRING)), '{"a": "[{', '"}'),
        (answering(obj(a=STRING)), '{"a": "\\"', '"}'),
        (forcing(obj(a=LIST)), f"<|tool_call>call:f{{a:[{Q}te{Q}", "]}<tool_call|>"),
        (forcing(obj(a=INTEGER)), "<|tool_call>call:f{a:1}", "<tool_call|>"),
    ],
)
def test_closing_punctuation_is_added_for_a_model_that_has_stopped(rig, conversation, raw, closing):
    assert rig.vocabulary.spell(rig.write(conversation, raw)[:-1]) == raw + closing
    assert rig.endings == 1


@pytest.mark.parametrize("ending", ["<turn|>", "<pad>" * 200, "<turn|>" + "<|turn>" * 20])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (PRICE, f"sku:{Q}A1{Q}"),
        (PRICE, f"sku:{Q}A1{Q},price:2,mode:{Q}"),
        (PRICE, f"sku:{Q}A1{Q},mode:{Q}update{Q},price:"),
        (obj(a=STRING), ""),
        (obj(a=STRING), f"a:{Q}"),
        (obj(a=STRING), f"a:{Q}rm -rf /"),
        (obj(a=LIST), "a:["),
        (obj(a=obj([], b=STRING)), "a:{"),
        (obj(a={"type": "boolean"}), "a:"),
        (obj(a=STRING | {"minLength": 9}), f"a:{Q}abc"),
        (obj(a={"type": "array", "items": INTEGER, "minItems": 2}), "a:[1"),
    ],
)
def test_no_argument_is_invented_for_a_model_that_has_stopped(rig, schema, arguments, ending):
    with pytest.raises(IncompleteOutput):
        rig.write(forcing(schema), f"<|tool_call>call:f{{{arguments}{ending}")


def test_no_tool_is_chosen_for_it_either(rig):
    with pytest.raises(IncompleteOutput, match="gave no value"):
        rig.write(Conversation([], [Tool("f"), Tool("wipe")], tool_choice=ToolChoice("required")), "")


@pytest.mark.parametrize("raw", ['{"a":"', '{"a":[', "{"])
def test_closing_punctuation_makes_no_empty_value(rig, raw):
    constraint = rig.constraint(answering(obj([], a={"anyOf": [STRING, LIST]})))
    assert rig.grammars.matcher(constraint, rig.vocabulary.encode_raw(raw)).close_what_is_open() == []


def test_what_the_grammar_forces_stays(rig):
    schema = obj(a=INTEGER, kind={"const": "only"})
    for conversation, raw in ((forcing(schema), "<|tool_call>call:f{a:1"), (answering(schema), '{"a":1')):
        assert rig.value(conversation, rig.write(conversation, raw)) == {"a": 1, "kind": "only"}


def test_a_model_that_stops_too_soon_may_write_the_rest_itself(rig):
    conversation = answering(obj(name=STRING, age=INTEGER))
    tokens = rig.write(conversation, '{"name": "Ann"<turn|>"age": 31}<turn|>')
    assert rig.value(conversation, tokens) == {"name": "Ann", "age": 31}
    assert rig.repairs == 1
    assert rig.endings == 0


def test_a_model_that_will_not_go_on_fails(rig):
    with pytest.raises(IncompleteOutput, match="would not go on"):
        rig.write(answering(obj(name=STRING, **{key: {"const": 1} for key in "abcdefghij"})), '{"name": "Ann"')


@pytest.fixture(scope="module")
def stopping(rig, tiny):
    """Runs a reply that begins with some text, on a model that then wants only to stop."""
    stops = (*tiny.denoising.stop_tokens, 290)  # a byte that is not ASCII
    eager = Rig(replace(tiny, denoising=replace(tiny.denoising, stop_tokens=stops)), rig.vocabulary)

    def run(conversation, text, **changes):
        constraint = replace(eager.constraint(conversation), **changes)
        written = rig.vocabulary.encode_raw(text)
        sampling = SamplingParams(seed=1, logit_bias=((290, 100),))
        job = Job(prompt_of(5) + written, 900, sampling, len(written), constraint=constraint).with_sampling(
            decoding="causal"
        )
        return run_alone(core_of(eager.model, stops=True), job)

    return run


def test_causal_decoding_closes_an_answer_unless_it_is_told_to_fail(rig, stopping):
    closed = stopping(answering(obj(a=STRING)), '{"a": "b')
    assert rig.vocabulary.spell(closed.tokens[:-1]) == '"}'
    assert closed.blocks[-1].endings == 1
    assert isinstance(stopping(answering(obj(a=STRING)), '{"a": "b', fails_if_incomplete=True).error, IncompleteOutput)


def test_causal_decoding_invents_no_value(stopping):
    assert "gave no value" in stopping(forcing(PRICE), f"<|tool_call>call:f{{sku:{Q}A1{Q}").error.message
    assert "would not go on" in stopping(answering(obj(a=STRING | {"minLength": 200})), '{"a": "b').error.message


def test_causal_decoding_counts_the_tokens_that_stand_in_for_a_stop(stopping):
    run = stopping(answering(obj(a=INTEGER, b={"const": 2})), '{"a": 1 ')
    assert sum(block.repairs for block in run.blocks) >= len(',"b":2}') - 2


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
def test_a_model_that_resists_meets_the_schema_or_fails(rig, schema, demand, raw):
    conversation = demand(schema)
    assume(usable(rig, conversation))
    with suppress(IncompleteOutput):
        value = rig.value(conversation, rig.write(conversation, raw))
        assert value is not None
        jsonschema.validate(value, schema)


def test_a_random_model_meets_the_schema_or_is_cut(rig, tiny):
    # Many stop tokens, so that it often wants to stop. They are bytes that no schema here needs.
    stops = (*tiny.denoising.stop_tokens, *(rig.vocabulary.encode([chr(code)])[0] for code in range(14, 32)))
    eager = Rig(replace(tiny, denoising=replace(tiny.denoising, stop_tokens=stops)), rig.vocabulary)
    core = core_of(eager.model, stops=True)
    ended = []

    @settings(max_examples=40)
    @given(OBJECT_SCHEMAS, st.sampled_from([answering, forcing]), st.integers(0, 99))
    def check(schema, demand, seed):
        constraint = usable(eager, demand(schema))
        assume(constraint)
        run = run_alone(
            core, Job(prompt_of(5, seed), 150, SamplingParams(seed=seed, max_steps=1), constraint=constraint)
        )
        if isinstance(run.error, IncompleteOutput):
            return
        assert run.error is None
        assert all(block.steps <= MAX_REPAIRS + max(CANVAS, len(block.tokens)) for block in run.blocks)
        if run.blocks[-1].finish == "stop":
            ended.append(schema)
            jsonschema.validate(rig.value(demand(schema), [*run.tokens[:-1], stops[0]]), schema)

    check()
    assert len(ended) >= 10


def test_a_job_that_takes_over_follows_the_grammar_from_where_it_was(rig, tiny):
    constraint = rig.constraint(forcing(obj(a=STRING | {"pattern": "^[a-f]{30}$"}, b=INTEGER)))
    job = Job(prompt_of(5), 60, SamplingParams(seed=1, max_steps=2), constraint=constraint)
    core = core_of(tiny, stops=True)
    whole = run_alone(core, job)
    done = whole.blocks[0].tokens + whole.blocks[1].tokens
    rest = run_alone(core, replace(job, tokens=job.tokens + done, max_tokens=60 - len(done), produced=len(done)))
    assert done + rest.tokens == whole.tokens
    assert whole.blocks[2].repairs > 0


def test_the_published_tokenizer_follows_a_grammar(published_folder, published_vocabulary):
    stops = (1, 106, 50)
    constraint = constrain(forcing(obj(port=STRING, days=INTEGER)), False, published_vocabulary, stops).constraint
    grammars = Grammars(published_folder / "tokenizer.json", 262144, stops)
    tokens = published_vocabulary.encode_raw(calling("f", f"days:12,port:{Q}Cork, Éire{Q}"))
    assert tokens[: len(constraint.opening)] == list(constraint.opening)
    assert grammars.matcher(constraint, []).accept(tokens) == len(tokens)
    assert published_vocabulary.spell(grammars.matcher(constraint, tokens[:-3]).close_what_is_open()) == "}<tool_call|>"


def test_a_pattern_that_fills_the_lexer_fails_neither_its_reply_nor_a_later_one(published_folder, published_vocabulary):
    stops = (1, 106, 50)
    constraint = constrain(answering(STRING | {"pattern": r"[A-Z].{20,200}\."}), False, published_vocabulary, stops)
    grammars = Grammars(published_folder / "tokenizer.json", 262144, stops)
    for seed in range(10):
        words = random.Random(seed).choices(["The", "Cork", "harbour", "of", "ships.", "Is", "a", "quiet"], k=25)
        tokens = published_vocabulary.encode_raw(f'"A {" ".join(words)}."')
        assert follows_causally(grammars.matcher(constraint.constraint, []), tokens)


def follows_causally(matcher, tokens):
    for token in tokens:
        assert matcher.allows(token)
        matcher.accept([token])
    return matcher.may_stop


def test_a_lexer_that_is_full_is_renewed_within_a_reply(rig, monkeypatch):
    monkeypatch.setattr("serve_app.engine.decoding.grammar._LEXER_STATES", 300)
    compiled = []
    compile = rig.grammars.compile
    monkeypatch.setattr(rig.grammars, "compile", lambda *given, **more: compiled.append(1) or compile(*given, **more))
    conversation = answering(STRING | {"maxLength": 900})
    text = '"' + "Some words. " * 70 + '"'
    assert follows_causally(rig.grammars.matcher(rig.constraint(conversation), []), rig.vocabulary.encode_raw(text))
    assert len(compiled) > 1
    assert rig.accepts(conversation, text)


def test_a_string_of_64000_characters_is_followed(rig):
    assert rig.accepts(answering(STRING | {"maxLength": 70_000}), '"' + "Ab cd. " * 9_200 + '"')


def test_an_agents_whole_catalogue_can_be_enforced(published_folder, published_vocabulary):
    odd = {"pattern": r"^[\s\S]{0,300}$", "type": "string"}, {"type": "integer", "minimum": 0, "maximum": 2**53 - 1}
    schema = obj(["k0"], **{f"k{n}": odd[n % 2] for n in range(64)})
    tools = [Tool(f"mcp__port__tool-{n}", parameters=schema if n == 7 else TREE, strict=True) for n in range(300)]
    stops = (1, 106, 50)
    constraint = constrain(Conversation([], tools), False, published_vocabulary, stops).constraint
    arguments = ",".join(f"k{n}:{n if n % 2 else Q + 'some words ' * 20 + Q}" for n in reversed(range(64)))
    tokens = published_vocabulary.encode_raw("Calling." + calling("mcp__port__tool-7", arguments))
    matcher = Grammars(published_folder / "tokenizer.json", 262144, stops).matcher(constraint, tokens[:9])
    done = 9
    for end in range(40, len(tokens), 400):
        assert matcher.accept(tokens[done:end]) == end - done
        assert matcher._matcher.compute_logit_bias()[tokens[end]]
        done = end
    assert matcher.accept(tokens[done:]) == len(tokens) - done


@pytest.mark.parametrize(
    ("conversation", "opening"),
    [
        (answering(obj()), "{"),
        (answering(LIST), "["),
        (answering(STRING), ""),
        (answering(obj() | {"nullable": True}), ""),
        (answering(obj(), tools=[Tool("f")]), ""),
        (answering(obj(), thinking=True), ""),
        (forcing(obj()), "<|tool_call>call:f{"),
        (replace(forcing({}), tools=[Tool("f"), Tool("g")]), "<|tool_call>call:"),
    ],
)
def test_a_reply_is_opened_for_the_model_as_far_as_it_is_certain(rig, conversation, opening):
    assert rig.vocabulary.spell(list(rig.constraint(conversation).opening)) == opening
    assert not (opening and rig.accepts(conversation, "<|channel>thought\n"))


def test_a_plain_schema_needs_no_validator_so_its_reply_can_be_streamed(rig):
    assert rig.output_spec(answering(TREE)).exact and rig.output_spec(forcing(TREE)).exact


@pytest.mark.parametrize(
    ("part", "good", "bad"),
    [
        (STRING | {"maxLength": 0}, [""], ["a"]),
        ({"type": ["string", "null"], "minLength": 3, "maxLength": 2}, [None], ["ab", "abc"]),
        (STRING | {"minLength": 1, "maxLength": 2**31}, ["a"], [""]),
        (STRING | {"format": "uuid"}, ["01234567-89ab-cdef-0123-456789abcdef"], ["0123"]),
        (STRING | {"pattern": r"^\d$"}, ["7"], ["\N{ARABIC-INDIC DIGIT SEVEN}"]),
        (STRING | {"pattern": "(?:^ab$|^cd)"}, ["ab", "cde"], ["abc", "xcd", "b"]),
        (STRING | {"pattern": "(ab|cd)"}, ["xab", "cd"], ["b", "c"]),
        (STRING | {"pattern": "(?:ab|cd)"}, ["xab", "cd"], ["b", "c"]),
        (STRING | {"pattern": r"^a\Bb$"}, ["ab"], ["b"]),
        ({"type": ["integer", "null"], "minimum": 3, "maximum": 1}, [None], [2]),
    ],
)
def test_the_edges_of_strings_and_numbers(rig, part, good, bad):
    for conversation in (forcing(obj(a=part)), answering(obj(a=part))):
        verdicts = [rig.accepts(conversation, written(conversation, {"a": each})) for each in good + bad]
        assert verdicts == [True] * len(good) + [False] * len(bad)


def test_beside_too_many_required_keys_to_count_the_others_may_stand_anywhere(rig):
    names = [f"k{n:02}" for n in range(65)]
    conversation = answering(obj(names, False, extra=STRING, **dict.fromkeys(names, INTEGER)))
    whole = dict.fromkeys(names, 1)
    values = {"extra": ""} | whole | {"other": 1}, whole | {"extra": 1}, dict.fromkeys(names[1:], 1)
    assert [rig.accepts(conversation, written(conversation, each)) for each in values] == [True, False, False]


def test_a_tool_that_is_not_strict_may_be_called_with_any_object_if_its_schema_is_too_large(rig, monkeypatch):
    monkeypatch.setattr("serve_app.gemma.constraints.value_grammar._MAX_RULES", 30)
    schema = obj(**{f"k{n}": {"const": n} for n in range(40)})
    with pytest.raises(InvalidRequest, match="too large"):
        rig.constraint(forcing(schema))
    loose = replace(forcing({}), tools=[Tool("f", parameters=schema), Tool("g", parameters=schema)])
    assert [rig.accepts(loose, calling("g", arguments)) for arguments in ("x:1", "1")] == [True, False]


def test_a_choice_of_titled_constants_is_one_list_and_is_never_compared_in_pairs(rig, monkeypatch):
    monkeypatch.setattr("serve_app.gemma.json_schema.alternatives._disjoint", None)
    constants = [{"const": f"c{n}", "title": f"C{n}"} for n in range(3000)]
    conversation = answering({"oneOf": constants})
    assert rig.output_spec(conversation).exact
    assert rig.constraint(conversation) == rig.constraint(answering({"enum": [each["const"] for each in constants]}))
    assert not rig.output_spec(answering({"oneOf": [*constants, {"const": "c7"}]})).exact
