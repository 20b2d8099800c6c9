import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.conversation import Tool
from serve_app.gemma.parsing.calls import CallReader
from serve_app.gemma.parsing.readings import QUOTE
from serve_app.gemma.prompt.values import write_value

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
PROPERTIES = {
    "query": {"type": "string"},
    "path": {"type": "string"},
    "limit": {"type": "integer"},
    "exact": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "map": {"type": "object"},
    "note": {"type": ["string", "null"]},
}
READER = CallReader(
    [
        Tool("search", parameters={"properties": PROPERTIES}),
        Tool("files.read_all", parameters={"properties": {"path": {"type": "string"}}}),
        Tool("any"),
    ]
)


def spelt(value):
    return "".join(piece if isinstance(piece, str) else QUOTE for piece in write_value(value))


def read(text, closed=True):
    (call,) = READER.read(text.replace("§", QUOTE), closed) or [None]
    return call


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("(query='it\\'s', exact=True, note=None)", {"query": "it's", "exact": True, "note": None}),
        ('(query="""a "b"\nc""")', {"query": 'a "b"\nc'}),
        ('{query:"say "hi", twice",limit:2}', {"query": 'say "hi", twice', "limit": 2}),
        (r'{"query":"a\nb\u00e9\ud83d\ude00 \d"}', {"query": "a\nbé😀 \\d"}),
        ('{query:"kelp§}', {"query": "kelp"}),
        ('{query:§kelp"}', {"query": "kelp"}),
        ("{path:§a.txt,query:§kelp§}", {"path": "a.txt", "query": "kelp"}),
        ("{limit:3,query:a, b§}", {"limit": 3, "query": "a, b"}),
        ("{query:§a§ limit:2,}", {"query": "a", "limit": 2}),
        ("{query:kelp\nlimit:2}", {"query": "kelp", "limit": 2}),
        ("{query:f(a, b),path:http://x/y}", {"query": "f(a, b)", "path": "http://x/y"}),
        ("{query:§a§", {"query": "a"}),
        ("{query:§a§}}", {"query": "a"}),
        ("{{query:§a§}}", {"query": "a"}),
        ('({"query": "a"})', {"query": "a"}),
        ("{query:007,path:1.10}", {"query": "007", "path": "1.10"}),
        ("{limit:§3§,exact:§true§}", {"limit": 3, "exact": True}),
        ("{limit:§many§}", {"limit": "many"}),
        ('{tags:§["a", "b"]§}', {"tags": ["a", "b"]}),
        ("{tags:§a§}", {"tags": ["a"]}),
        ("{tags:[a,b]}", {"tags": ["a", "b"]}),
        ("{query:{a:1}}", {"query": '{"a": 1}'}),
        ("{limit:1_000}", {"limit": 1000}),
        ("{limit:0x1F,tags:('a',)}", {"limit": 31, "tags": ["a"]}),
        ("{limit:§null§,note:§null§}", {"limit": "null", "note": "null"}),
        ("{tags:§a, b§}", {"tags": "a, b"}),
        ("{query:§input(§Name: §)§}", {"query": 'input("Name: ")'}),
        ("{query:§s.split(§,§) + §§§,limit:1}", {"query": 's.split(",") + ""', "limit": 1}),
        ("{path:§a§query:§b§}", {"path": "a", "query": "b"}),
        ("{query:§a§\nlimit:5\npath:§b§}", {"query": "a", "limit": 5, "path": "b"}),
        ('(query="a" limit=5 path="b")', {"query": "a", "limit": 5, "path": "b"}),
        ("{query:§echo 'hi'}", {"query": "echo 'hi'"}),
        ("{query:curl --x=1 http://x.y/z}", {"query": "curl --x=1 http://x.y/z"}),
        ("(query='it's')", {"query": "it's"}),
        ("{map:{Price (USD):1,og:title:§a§}}", {"map": {"Price (USD)": 1, "og:title": "a"}}),
        ("", {}),
        ("{query:§§,path:'''a'''}", {"query": "", "path": "a"}),
        ('{query:"§}', {"query": ""}),
    ],
)
def test_slips_are_mended(text, arguments):
    assert json.dumps(read(f"call:search{text}").arguments) == json.dumps(arguments)


@pytest.mark.parametrize(
    "text",
    ["call:files.read_all{path:§a§}", "call:read_all('a')", "call:Files_ReadAll{path:§a§}", " files.read_all {path:a}",
     "call:api:files.read_all{path:§a§}", '{"name": "files.read_all", "arguments": {"path": "a"}}'],
)  # fmt: skip
def test_names_are_mended(text):
    assert read(text).name == "files.read_all"
    assert read(text).arguments == {"path": "a"}


@pytest.mark.parametrize(
    ("text", "closed"),
    [
        ("call:delete{}", True),
        ("call:search('a', 3)", True),
        ("call:search{query:}", True),
        ("call:search{query:§rm -r bui", True),
        ("call:search{query:§rm {a,b}", False),
        ("call:search{query:§a,limit:2}", True),
        ("call:search{limit:1", False),
        *((f"call:search{{{text}}}", True) for text in ("other:1e999", "limit:1,000", "limit:0755", "limit:1 limit:2")),
        *((f"call:search{{{text}}}", True) for text in ("query:smile :)", "query:§the boys'", "query:undefined")),
        *((f"call:search{{{text}}}", True) for text in ("query:r'a'", "query:§print(§path:§)§", "query:§f(){a")),
        *((f"call:any{{{text}}}", True) for text in ("a:{b:1,c:2", "a:[[1,2,[3]]", "a:.5", "a:NaN")),
        *((f"call:search{{query:§a\n§{text}§b§}}", True) for text in (" lang:", " limit:5,lang:", " path ", ",", " ")),
        *((f"call:search{{{text}}}", True) for text in ("tags:§a§,§b§]", "tags:[§a§;§b§]", "query:§a§;path:§b§")),
        ("call:read_all(q=hi)", True),
        ("call:search{query:§a§,tags:[§b§,@,,],path:§c§}", True),
        ("call:search{limit:1} and more", True),
        ("call:any{a:" + "[" * 5000, True),
        *(
            (f"call:search{{{text}}}", True)
            for text in ("query:a lang:en§", "query:f(a§", "query:a:§", 'query:"a,limit:2§', 'query:§a\\"')
        ),
    ],
)
def test_what_would_be_a_guess_is_not_run(text, closed):
    assert read(text, closed) is None


TEXT = st.text(st.sampled_from("ab1 ,:={}[]()\"'\\\né"), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=600)
@given(st.dictionaries(TEXT, VALUES, max_size=4))
def test_what_is_written_is_read_back(arguments):
    written = spelt(arguments)
    assert json.dumps(read(f"call:any{written}").arguments, sort_keys=True) == json.dumps(arguments, sort_keys=True)


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from([*"{}[](),:=\"'\\§ \n1-.", "query", "limit", "tags", "true", "\\ud800"])), st.booleans()
)
def test_any_text_gives_json_or_nothing(pieces, closed):
    call = read("call:search{" + "".join(pieces), closed)
    if call is not None:
        assert json.loads(call.json.encode()) == call.arguments


def requiring(key, **properties):
    return {"type": "object", "properties": properties, "required": [key]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": [1, 2]}, "§2§", 2),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"anyOf": [{"type": "string", "enum": ["all"]}, INTEGER]}, "§3§", 3),
        ({"items": INTEGER}, "§[1]§", [1]),
        ({"prefixItems": [STRING, INTEGER]}, "[1,§2§]", ["1", 2]),
        ({"type": "array", "items": INTEGER}, "[+1,+2]", [1, 2]),
        (STRING, "{b:[§é§,1]}", '{"b": ["é", 1]}'),
        ({"type": "array", "items": STRING}, "§{b:1}§", "{b:1}"),
        ({"type": "array", "items": STRING}, "§[a, b]§", "[a, b]"),
        ({"anyOf": [STRING, {"type": "array", "items": INTEGER}]}, "1", 1),
        ({"anyOf": [requiring("x", n=STRING), requiring("y", n=INTEGER)]}, "{y:0,n:§1§}", {"y": 0, "n": 1}),
        ({"anyOf": [requiring("x", x=STRING), requiring("y", y=INTEGER)]}, "{y:+1}", {"y": 1}),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "null"]}, "7 up", "7 up"),
        ({"type": "array", "prefixItems": [STRING, INTEGER]}, "§b§", ["b"]),
        (INTEGER | {"minimum": "none"}, "§3§", 3),
        ({"properties": {"n": INTEGER}}, '§{"n": 1}§', {"n": 1}),
        (STRING, "f{x, y}", "f{x, y}"),
    ],
)
def test_a_value_takes_its_schemas_type_only_where_there_is_one_way(schema, text, value):
    reader = CallReader([Tool("f", parameters={"properties": {"a": schema}})])
    (call,) = reader.read(f"call:f{{a:{text}}}".replace("§", QUOTE), closed=True)
    assert call.json == json.dumps({"a": value}, ensure_ascii=False)


INTEGERS = {"items": INTEGER}
NUMBER = {"type": "number"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((INTEGER, text, 7) for text in ("07", "007", "+07", "§07§", "0o7", "0b111", "0x07", "07.0")),
        (INTEGER, "00", 0),
        (INTEGER, "-05", -5),
        (INTEGER, "-0x1F", -31),
        (INTEGER, "0089", 89),
        (NUMBER, "012.50", 12.5),
        (NUMBER, "010e1", 100),
        (INTEGERS, "[07,05,10,09]", [7, 5, 10, 9]),
        (INTEGERS, "[001, 002]", [1, 2]),
        (STRING, "07", "07"),
        (INTEGER, "§0755§", "0755"),
        # These may be octal, or text, or the rest of the number before.
        *((INTEGER, text, None) for text in ("010", "0644", "-012", "1,005")),
        *(({}, text, None) for text in ("07", "0o7")),
        *((INTEGERS, text, None) for text in ("[1,000]", "[12,080]", "[1 000]", "[1,005.0]")),
        ({"items": NUMBER}, "[1,05]", None),
    ],
)
def test_a_number_is_read_in_any_spelling_that_has_one_meaning(schema, text, value):
    reader = CallReader([Tool("f", parameters={"properties": {"a": schema}})])
    calls = reader.read(f"call:f{{a:{text}}}".replace("§", QUOTE), closed=True)
    if value is None:
        assert calls == []
    else:
        assert [call.json for call in calls] == [json.dumps({"a": value})]


def test_a_search_for_mends_is_given_up_when_it_has_cost_too_much(monkeypatch):
    monkeypatch.setattr("serve_app.gemma.parsing.arguments._BASE_WORK", 50)
    monkeypatch.setattr("serve_app.gemma.parsing.arguments._WORK_PER_CHARACTER", 0)
    few = "call:search{tags:[" + "§a§," * 2 + "]"
    many = "call:search{tags:[" + "§a§," * 99 + "]"
    assert read(few) is not None
    assert read(many) is None
    assert read(many + "}") is not None  # It needs no mend.


ROWS = {"type": "array", "items": {"properties": {"id": INTEGER, "tags": {"type": "array", "items": STRING}}}}
LONG_VALUES = {
    "code": (STRING, '5" wide\n' + '{"a": "b", "c": f(x, y)},\n' * 5000),
    "numbers": ({}, [7] * 3000),
    "rows": (ROWS, [{"id": index, "tags": ["a b"]} for index in range(500)]),
    "matrix": ({"items": {"items": INTEGER}}, [[1, 2, 3]] * 500),
}


@pytest.mark.parametrize("in_json", [False, True])
@pytest.mark.parametrize("kind", LONG_VALUES)
def test_the_work_of_mending_a_last_brace_grows_only_with_the_calls_length(monkeypatch, kind, in_json):
    monkeypatch.setattr("serve_app.gemma.parsing.arguments._BASE_WORK", 0)
    schema, value = LONG_VALUES[kind]
    written = json.dumps({"a": value}) if in_json else spelt({"a": value})
    (call,) = CallReader([Tool("f", parameters={"properties": {"a": schema}})]).read(f"call:f{written[:-1]}", True)
    assert call.arguments == {"a": value}


def test_a_long_call_is_not_run_if_its_brace_may_be_missing_elsewhere():
    assert read("call:any{a:{" + ",".join(f"k{index}:1" for index in range(1000)) + "}") is None


def test_the_places_where_a_long_string_may_end_share_its_text():
    text = "call:search{query:§" + LONG_VALUES["code"][1] + "§"
    tracemalloc.start()
    try:
        assert read(text)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 200 * len(text)
