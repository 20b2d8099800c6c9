"""The grammar of one whole reply, when its request demands a schema or a call."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from serve_app.blocks import Constraint
from serve_app.conversation import FREE_TEXT, Conversation, JsonObject, Tool
from serve_app.errors import InvalidRequest
from serve_app.gemma.call_grammar import ArgumentRules, literal
from serve_app.gemma.schema_parts import HARMLESS, Unenforceable
from serve_app.gemma.string_patterns import pattern_core
from serve_app.gemma.vocabulary import Control, Piece, Vocabulary

MAX_GRAMMAR_BYTES = 2**20
# The model's own whitespace is allowed, since forbidding it costs accuracy, but not without end.
_WHITESPACE = r"[ \n\r\t]{1,64}"
_JSON_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_TOKEN_RULES = {
    "quote": Control.QUOTE,
    "open_call": Control.CALL,
    "end_call": Control.END_CALL,
    "open_thought": Control.CHANNEL,
    "end_thought": Control.END_CHANNEL,
    "signpost": Control.THINK,  # means nothing within a call, so the parser skips it
}


def constrain(
    conversation: Conversation, in_thought: bool, vocabulary: Vocabulary, stop_tokens: Sequence[int]
) -> Constraint | None:
    tools, choice = conversation.callable_tools, conversation.tool_choice
    forced = choice.mode == "required"
    schema = None if forced else conversation.answer_schema
    if not forced and schema is None and not (tools and (choice.names or any(tool.strict for tool in tools))):
        return None

    def any_of(*excluded: Control) -> str:
        tokens = vocabulary.special_tokens - {*stop_tokens, *map(vocabulary.id, excluded)}
        return f"(TEXT | <[{','.join(map(str, sorted(tokens)))}]>)"

    opening = [] if conversation.thinking else _opening(tools, schema, forced)
    lines = [f"{name}: <[{vocabulary.id(control)}]>" for name, control in _TOKEN_RULES.items()]
    lines += ["TEXT: /(?s:.+)/", f"WS: /{_WHITESPACE}/", *_call_rules(tools)]
    if forced or schema is not None:
        answers = ["call WS? (call WS?)*" if choice.parallel else "call WS?"] if tools else []
        answers += [] if schema is None else ["@answer WS?"]
        thought = f"{any_of(Control.END_CHANNEL)}* end_thought"
        before = "" if opening else thought if in_thought else f"(open_thought {thought})?"
        lines.append(f"start: {before} WS? ({' | '.join(answers)})")
    else:  # Only calls are held to anything, wherever they stand.
        lines.append(f"start: ({any_of(Control.CALL)} | call)*")

    grammars = [{"name": "reply", "lark_grammar": "\n".join(lines)}, *_input_grammars(tools)]
    grammars += [] if schema is None else [_checked(_answer_grammar(schema), "The answer's schema")]
    return Constraint(
        _valid(json.dumps({"grammars": grammars}), "The tools' schemas"),
        opening=tuple(vocabulary.encode(opening)),
        end_thought=vocabulary.id(Control.END_CHANNEL),
        closers=(vocabulary.id(Control.END_CALL), vocabulary.id(Control.QUOTE)),
        patterns=tuple(dict.fromkeys(map(pattern_core, _patterns_in([schema, *(tool.parameters for tool in tools)])))),
        signpost=vocabulary.id(_TOKEN_RULES["signpost"]),
    )


def _opening(tools: Sequence[Tool], schema: JsonObject | None, forced: bool) -> list[Piece]:
    """Left to itself, the model starts most JSON answers with a code fence."""
    if forced:
        return [Control.CALL, f"call:{tools[0].name}{{" if len(tools) == 1 else "call:"]
    kind = schema.get("type") if schema and not tools else None
    return ["{"] if kind == "object" else ["["] if kind == "array" else []


def _call_rules(tools: Sequence[Tool]) -> list[str]:
    lines, calls = [], []
    for index, tool in enumerate(tools):
        if tool.input_grammar:
            arguments = f'"{{" WS? "{FREE_TEXT}:" WS? quote @input{index} quote WS? "}}"'
        else:
            rules = _argument_rules(tool, f"t{index}")
            arguments = rules.start
            lines += rules.lines
        calls.append(f"{literal('call:' + tool.name)} {arguments}")
    return [*lines, f"call: open_call ({' | '.join(calls)}) WS? end_call"] if calls else []


def _argument_rules(tool: Tool, prefix: str) -> ArgumentRules:
    try:
        return ArgumentRules(tool.parameters, prefix, lenient=not tool.strict)
    except (Unenforceable, RecursionError) as error:
        if not tool.strict:  # Nothing was promised for it but a call that can be read.
            return ArgumentRules({}, prefix, lenient=True)
        cause = error if isinstance(error, Unenforceable) else "its '$ref's are nested too deeply"
        raise InvalidRequest(f"The schema of the tool {tool.name!r} cannot be enforced: {cause}.", "tools") from None


def _input_grammars(tools: Sequence[Tool]) -> list[JsonObject]:
    grammars = []
    for index, tool in enumerate(tools):
        if given := tool.input_grammar:
            lark = given.definition if given.syntax == "lark" else f"start: /{regex_to_lark(given.definition, '')}/"
            grammars.append(_checked({"name": f"input{index}", "lark_grammar": lark}, f"The grammar of {tool.name!r}"))
    return grammars


def _answer_grammar(schema: JsonObject) -> JsonObject:
    options = {"x-guidance": {"whitespace_pattern": _WHITESPACE}}
    return {"name": "answer", "json_schema": _without_annotations(schema) | options}


def _without_annotations(node: Any) -> Any:
    """llguidance refuses formats that it does not know, and some keywords even where they demand nothing."""
    if isinstance(node, list):
        return [_without_annotations(item) for item in node]
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, value in node.items():
        if key in ("properties", "$defs", "definitions", "patternProperties") and isinstance(value, dict):
            kept[key] = {name: _without_annotations(schema) for name, schema in value.items()}
        elif key in ("const", "enum"):
            kept[key] = value
        elif (key, value) not in HARMLESS and (key != "format" or str(value) in _JSON_FORMATS):
            kept[key] = _without_annotations(value)
    return kept


def _patterns_in(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("pattern"), str):
        yield node["pattern"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _patterns_in(child)


def _checked(grammar: JsonObject, subject: str) -> JsonObject:
    _valid(json.dumps({"grammars": [grammar]}), subject)
    return grammar


def _valid(grammar: str, subject: str) -> str:
    problem = "it is too large" if len(grammar) > MAX_GRAMMAR_BYTES else _problem_with(grammar)
    if problem:
        raise InvalidRequest(f"{subject} cannot be enforced: {problem}")
    return grammar


@lru_cache(64)
def _problem_with(grammar: str) -> str:
    lines = [line for line in LLMatcher.validate_grammar(grammar).splitlines() if line[:1].strip()]  # not its excerpts
    return " ".join(lines).replace("regex parse error:", "a 'pattern' or regex is not supported:")[:400]
