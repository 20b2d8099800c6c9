"""The grammar of one whole reply, when its request demands a form of answer or a call."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from llguidance import LLMatcher, regex_to_lark

from serve_app.conversation import FREE_TEXT, Conversation, JsonObject, TextGrammar, Tool, ToolCall
from serve_app.errors import InvalidRequest
from serve_app.gemma.constraints.schema_validation import Validator
from serve_app.gemma.constraints.value_grammar import ValueRules
from serve_app.gemma.constraints.value_syntax import CallSyntax, JsonSyntax, Syntax, literal
from serve_app.gemma.json_schema.alternatives import Alternatives, Unenforceable
from serve_app.gemma.vocabulary import Control, Piece, Vocabulary
from serve_app.jobs import Constraint

MAX_GRAMMAR_BYTES = 2**21
# The model's own whitespace is allowed, since forbidding it costs accuracy, but not without end.
_WHITESPACE = r"[ \n\r\t]{1,64}"
_TOKEN_RULES = {
    "quote": Control.QUOTE,
    "open_call": Control.CALL,
    "end_call": Control.END_CALL,
    "open_thought": Control.CHANNEL,
    "end_thought": Control.END_CHANNEL,
}


@dataclass(frozen=True)
class OutputSpec:
    """What a reply is held to: by a grammar as it is written, and by validators once it is whole."""

    constraint: Constraint
    answer: Validator | None = None
    calls: Mapping[str, Validator] = field(default_factory=dict)  # of the strict tools
    exact: bool = True  # whether the grammar alone is expected to satisfy them

    def miss_in_call(self, call: ToolCall) -> str | None:
        miss = self.calls[call.name].miss(call.arguments) if call.name in self.calls else None
        return miss and f"The model's call of {call.name!r} does not meet {miss}"

    def miss_in_answer(self, text: str) -> str | None:
        try:
            miss = self.answer.miss(json.loads(text)) if self.answer else None
        except (ValueError, RecursionError):
            return "The model's answer is not JSON that can be read"
        return miss and f"The model's answer does not meet {miss}"


def constrain(
    conversation: Conversation,
    in_thought: bool,
    vocabulary: Vocabulary,
    stop_tokens: Sequence[int],
    may_think: bool = True,
) -> OutputSpec | None:
    tools = conversation.callable_tools
    choice = conversation.tool_choice
    forced = choice.mode == "required"
    if not conversation.is_demanding and not (tools and (choice.names or any(tool.strict for tool in tools))):
        return None

    def any_of(*excluded: Control) -> str:
        tokens = vocabulary.special_tokens - {*stop_tokens, *map(vocabulary.id, excluded)}
        return f"(TEXT | <[{','.join(map(str, sorted(tokens)))}]>)"

    rules = _Rules()
    opening = [] if conversation.thinking else _opening(conversation)
    calls = [rules.call(tool, index) for index, tool in enumerate(tools)]
    lines = [f"{name}: <[{vocabulary.id(control)}]>" for name, control in _TOKEN_RULES.items()]
    lines += ["TEXT: /(?s:.+)/", f"WS: /{_WHITESPACE}/"]
    lines += [f"call: open_call ({' | '.join(calls)}) WS? end_call"] if calls else []
    if conversation.is_demanding:
        answers = ["WS? call WS? (call WS?)*" if choice.parallel else "WS? call WS?"] if tools else []
        answers += [] if forced else [rules.answer(conversation)]
        thought = f"{any_of(Control.END_CHANNEL)}* end_thought"
        before = "" if opening or not may_think else thought if in_thought else f"(open_thought {thought})?"
        lines.append(f"start: {before} ({' | '.join(answers)})")
    else:  # Only calls are held to anything, wherever they stand.
        lines.append(f"start: ({any_of(Control.CALL)} | call)*")

    grammars = [{"name": "reply", "lark_grammar": "\n".join(lines + rules.lines)}, *rules.grammars]
    constraint = Constraint(
        _valid(json.dumps({"grammars": grammars}), "The request's schemas"),
        opening=tuple(vocabulary.encode(opening)),
        end_thought=vocabulary.id(Control.END_CHANNEL),
        open_call=vocabulary.id(Control.CALL),
        end_call=vocabulary.id(Control.END_CALL),
        quote=vocabulary.id(Control.QUOTE),
    )
    return OutputSpec(constraint, rules.answer_validator, rules.call_validators, rules.exact)


def _opening(conversation: Conversation) -> list[Piece]:
    """Left to itself, the model starts most JSON answers with a code fence."""
    tools = conversation.callable_tools
    schema = conversation.answer_schema
    if conversation.tool_choice.mode == "required":
        return [Control.CALL, f"call:{tools[0].name}{{" if len(tools) == 1 else "call:"]
    kind = schema.get("type") if schema and not tools and not schema.get("nullable") else None
    return ["{"] if kind == "object" else ["["] if kind == "array" else []


class _Rules:
    """Gathers the definitions that a reply's calls and answer need."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.grammars: list[JsonObject] = []
        self.answer_validator: Validator | None = None
        self.call_validators: dict[str, Validator] = {}
        self.exact = True

    def answer(self, conversation: Conversation) -> str:
        if conversation.answer_grammar:
            return self._given(conversation.answer_grammar, "answer", "The answer's grammar")
        parts = Alternatives(conversation.answer_schema or {}, lenient=False)
        start = self._value(parts, parts.root, JsonSyntax(), "a", "The answer's schema")
        self.answer_validator = Validator(parts.root)
        self.exact = self.exact and parts.exact
        return f"WS? {start} WS?"

    def call(self, tool: Tool, index: int) -> str:
        name = literal(f"call:{tool.name}")
        if tool.input_grammar:
            text = self._given(tool.input_grammar, f"input{index}", f"The grammar of {tool.name!r}")
            return f'{name} "{{" WS? "{FREE_TEXT}:" WS? quote {text} quote WS? "}}"'
        # Nothing is promised for a tool that is not strict but a call that can be read.
        parts = Alternatives(tool.parameters, lenient=not tool.strict)
        schema, subject = {"allOf": [parts.root, {"type": "object"}]}, f"The schema of the tool {tool.name!r}"
        try:
            arguments = self._value(parts, schema, CallSyntax(), f"t{index}", subject)
        except InvalidRequest:
            if tool.strict:
                raise
            arguments = self._value(parts, {"type": "object"}, CallSyntax(), f"t{index}", subject)
        if tool.strict:
            self.call_validators[tool.name] = Validator(parts.root)
            self.exact = self.exact and parts.exact
        return f"{name} {arguments}"

    def _value(self, parts: Alternatives, schema: JsonObject, syntax: Syntax, prefix: str, subject: str) -> str:
        try:
            rules = ValueRules(parts, schema, syntax, prefix)
        except (Unenforceable, RecursionError) as error:
            cause = error if isinstance(error, Unenforceable) else "its '$ref's are nested too deeply"
            param = "tools" if isinstance(syntax, CallSyntax) else None
            raise InvalidRequest(f"{subject} cannot be enforced: {cause}.", param) from None
        self.lines += rules.lines
        return rules.start

    def _given(self, given: TextGrammar, name: str, subject: str) -> str:
        lark = given.definition if given.syntax == "lark" else f"start: /{regex_to_lark(given.definition, '')}/"
        self.grammars.append(_checked({"name": name, "lark_grammar": lark}, subject))
        return f"@{name}"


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
