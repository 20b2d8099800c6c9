"""A schema in the one dialect that all its readers share, and taken apart into alternatives."""

import pytest

from serve_app.gemma.constraints.schema_validation import Validator
from serve_app.gemma.json_schema.alternatives import Alternatives, Unenforceable
from serve_app.gemma.json_schema.dialects import normalise, resolve_reference

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
NULL = {"type": "null"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"$schema": "draft-04", "$id": "it", "enum": None, "default": None}, {"default": None}),
        ({"minimum": 1, "exclusiveMinimum": True}, {"exclusiveMinimum": 1}),
        ({"maximum": 9, "exclusiveMaximum": True}, {"exclusiveMaximum": 9}),
        ({"maximum": 9, "exclusiveMaximum": False}, {"maximum": 9}),
        (
            {"dependencies": {"a": ["b"], "c": {"required": ["d"]}}},
            {"dependentRequired": {"a": ["b"]}, "dependentSchemas": {"c": {"required": ["d"]}}},
        ),
        ({"$ref": "#/items/0"}, {"$ref": "#/prefixItems/0"}),
        ({"$ref": "#/additionalItems"}, {"$ref": "#/items"}),
        ({"$ref": "#/properties/items/0"}, {"$ref": "#/properties/items/0"}),
        (STRING | {"const": "a", "nullable": True}, {"anyOf": [STRING | {"const": "a"}, NULL]}),
        ({"properties": {}, "nullable": True}, {"properties": {}, "type": ["object", "null"]}),
        (
            STRING | {"anyOf": [{"const": "a"}], "nullable": True},
            {"anyOf": [STRING | {"anyOf": [{"const": "a"}]}, NULL]},
        ),
    ],
)
def test_each_dialect_becomes_the_latest_draft(given, expected):
    assert normalise(given) == expected


@pytest.mark.parametrize(
    ("name", "reference"), [({"$anchor": "n"}, "#n"), ({"$id": "n"}, "n"), ({"$id": "urn:n#"}, "urn:n")]
)
def test_a_named_place_is_found_whatever_the_way_to_it(name, reference):
    root = normalise({"$ref": reference, "$defs": {"a/b~0 c": {"anyOf": [STRING, INTEGER | name]}}})
    assert resolve_reference(root, root["$ref"])["type"] == "integer"
    assert resolve_reference(root, root["$ref"] + "/type/further") is None


def alternatives(schema):
    parts = Alternatives(schema, lenient=False)
    return parts.of(parts.root), parts.exact


@pytest.mark.parametrize(
    ("first", "second", "both"),
    [
        ({"enum": [1, 2, "a"]}, {"enum": [True, 2, "a"]}, {"enum": [2, "a"]}),
        ({"required": ["a", "b"]}, {"required": ["b", "c"]}, {"required": ["a", "b", "c"]}),
        ({"minLength": 2, "maxLength": 5}, {"minLength": 1, "maxLength": 9}, {"minLength": 2, "maxLength": 5}),
        ({"items": INTEGER}, {"items": {"minimum": 1}}, {"items": {"allOf": [{"minimum": 1}, INTEGER]}}),
        ({"exclusiveMinimum": 5}, {"exclusiveMinimum": 1}, {"exclusiveMinimum": 5}),
        ({"properties": {"a": INTEGER}}, {"properties": {"b": STRING}}, {"properties": {"a": INTEGER, "b": STRING}}),
        ({"items": INTEGER}, {"items": True}, {"items": INTEGER}),
        ({"additionalProperties": False}, {"additionalProperties": True}, {"additionalProperties": False}),
        (
            {"prefixItems": [INTEGER, True]},
            {"prefixItems": [True, STRING, NULL]},
            {"prefixItems": [INTEGER, STRING, NULL]},
        ),
    ],
)
def test_all_of_keeps_the_demands_of_both(first, second, both):
    options, is_exact = alternatives({"allOf": [first, second]})
    assert options == [both]
    assert is_exact


def tagged(tag, required=("kind",)):
    schema = {"type": "object", "properties": {"kind": tag}}
    if required:
        schema["required"] = list(required)
    return schema


@pytest.mark.parametrize(
    ("schema", "is_exact"),
    [
        ({"anyOf": [INTEGER, {"type": "number"}]}, True),
        ({"oneOf": [INTEGER, {"type": "number"}]}, False),
        ({"oneOf": [INTEGER, STRING]}, True),
        ({"oneOf": [{"enum": [1, 2]}, {"const": 3}]}, True),
        ({"oneOf": [{"enum": [1, 2]}, {"const": 2}]}, False),
        ({"oneOf": [tagged({"const": 1}), tagged({"enum": [2, 3]}, ())]}, True),
        ({"oneOf": [tagged({"const": 1}, ()), tagged({"const": 2})]}, True),
        ({"oneOf": [tagged({"const": 1}, ()), tagged({"const": 2}, ())]}, False),
        ({"oneOf": [tagged({"const": 1}), tagged({"enum": [1, 2]})]}, False),
        ({"anyOf": [{"const": n} for n in range(300)]}, True),
        ({"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, False),
    ],
)
def test_a_grammar_is_trusted_alone_only_if_nothing_was_left_out(schema, is_exact):
    assert alternatives(schema)[1] == is_exact


def test_the_range_of_a_machines_numbers_is_no_bound():
    def within(edge):
        return {"minimum": -edge, "exclusiveMinimum": -edge, "maximum": edge, "exclusiveMaximum": edge}

    assert alternatives(within(2**53 - 1))[0] == [{}]
    assert alternatives(within(2**53 - 2))[0] == [within(2**53 - 2)]


def test_an_option_that_no_value_meets_is_dropped():
    assert alternatives({"enum": [1], "anyOf": [{"const": 2}, {"const": 1}]})[0] == [{"enum": [1]}]


def test_a_schema_that_is_nothing_but_itself_is_refused():
    with pytest.raises(Unenforceable, match="must point at another part"):
        alternatives({"allOf": [{"$ref": "#"}]})


def test_a_pattern_that_takes_too_long_counts_as_missed(monkeypatch):
    monkeypatch.setattr("serve_app.gemma.constraints.schema_validation._PATTERN_TIMEOUT_S", 0)
    assert "'pattern'" in Validator({"pattern": "^(a|aa)+$"}).miss("a" * 5000)
