"""Generated JSON Schemas."""

from hypothesis import strategies as st

_KEYS = st.sampled_from(["a", "ab", "b", "-i", "two words", "é", "a:b", "type", "x,y"])
_BOUNDS = st.tuples(st.integers(-20, 20), st.integers(0, 30))
_SCALARS = st.one_of(
    st.sampled_from(["string", "integer", "number", "boolean", "null", ["string", "null"]]).map(lambda t: {"type": t}),
    _BOUNDS.map(lambda b: {"type": "integer", "minimum": b[0], "maximum": b[0] + b[1]}),
    _BOUNDS.map(lambda b: {"type": "number", "exclusiveMinimum": b[0] / 4, "maximum": b[0] / 4 + b[1] + 1}),
    st.integers(0, 4).map(lambda n: {"type": "string", "minLength": n, "maxLength": n + 3}),
    st.sampled_from([r"^[A-Z]{2}\d{3}$", "^a*b$", "x", r"^\w+@\w+\.org$", "^(ab|é)+$"]).map(
        lambda pattern: {"type": "string", "pattern": pattern}
    ),
    st.lists(st.sampled_from(["red", "", "a,b}", 1, 2.5, True, None]), min_size=1, max_size=3).map(
        lambda v: {"enum": v}
    ),
    st.sampled_from([{"const": "x"}, {"const": [1]}, {}, {"$ref": "#/$defs/tree"}]),
)
_TREE = {"type": "object", "properties": {"kid": {"$ref": "#/$defs/tree"}, "n": {"type": "integer"}}, "required": ["n"]}


@st.composite
def _objects(draw, values):
    properties = draw(st.dictionaries(_KEYS, values, max_size=3))
    required = [key for key in properties if draw(st.booleans())]
    others = draw(st.sampled_from([False, False, True, {"type": "integer"}]))
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": others}


def _containers(values):
    arrays = st.tuples(values, st.integers(0, 2)).map(
        lambda a: {"type": "array", "items": a[0], "minItems": a[1], "maxItems": a[1] + 2}
    )
    return arrays | _objects(values) | st.lists(values, min_size=2, max_size=3).map(lambda options: {"anyOf": options})


OBJECT_SCHEMAS = _objects(st.recursive(_SCALARS, _containers, max_leaves=5)).map(
    lambda s: s | {"$defs": {"tree": _TREE}}
)
