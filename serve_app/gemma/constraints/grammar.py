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
_LONGEST_PROBLEM = 400  # characters of llguidance's message that a client is shown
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
        if call.name not in self.calls:
            return None
        miss = self.calls[call.name].miss(call.arguments)
        if miss is None:
            return None
        return f"The model's call of {call.name!r} does not meet {miss}"

    def miss_in_answer(self, text: str) -> str | None:
        if self.answer is None:
            return None
        try:
            miss = self.answer.miss(json.loads(text))
        except (ValueError, RecursionError):
            return "The model's answer is not JSON that can be read"
        if miss is None:
            return None
        return f"The model's answer does not meet {miss}"


def constrain(
    conversation: Conversation,
    in_thought: bool,
    vocabulary: Vocabulary,
    stop_tokens: Sequence[int],
    may_think: bool = True,
) -> OutputSpec | None:
    """Returns None if the request leaves the model free to write anything."""
    if not _needs_a_grammar(conversation):
        return None

    def anything_but(control: Control) -> str:
        tokens = vocabulary.special_tokens - {*stop_tokens, vocabulary.id(control)}
        listed = ",".join(map(str, sorted(tokens)))
        return f"(TEXT | <[{listed}]>)"

    rules = _Rules()
    opening = _opening(conversation)
    lines = [f"{name}: <[{vocabulary.id(control)}]>" for name, control in _TOKEN_RULES.items()]
    lines += ["TEXT: /(?s:.+)/", f"WS: /{_WHITESPACE}/"]
    calls = [rules.call(tool, index) for index, tool in enumerate(conversation.callable_tools)]
    if calls:
        lines.append(f"call: open_call ({' | '.join(calls)}) WS? end_call")
    if conversation.is_demanding:
        rest_of_thought = f"{anything_but(Control.END_CHANNEL)}* end_thought"
        if opening or not may_think:
            thought = ""
        elif in_thought:
            thought = rest_of_thought
        else:
            thought = f"(open_thought {rest_of_thought})?"
        lines.append(f"start: {thought} ({_after_the_thought(conversation, rules)})")
    else:  # Only calls are held to anything, wherever they stand.
        lines.append(f"start: ({anything_but(Control.CALL)} | call)*")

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


def _needs_a_grammar(conversation: Conversation) -> bool:
    if conversation.is_demanding:
        return True
    tools = conversation.callable_tools
    if tools and conversation.tool_choice.names:
        return True
    return any(tool.strict for tool in tools)


def _after_the_thought(conversation: Conversation, rules: "_Rules") -> str:
    """The choice between calls and an answer, as far as the request allows each."""
    choices = []
    if conversation.callable_tools:
        if conversation.tool_choice.parallel:
            choices.append("WS? call WS? (call WS?)*")
        else:
            choices.append("WS? call WS?")
    if conversation.tool_choice.mode != "required":
        choices.append(rules.answer(conversation))
    return " | ".join(choices)


def _opening(conversation: Conversation) -> list[Piece]:
    """The beginning that we write for the model. Left to itself, it starts most JSON answers with a code fence."""
    if conversation.thinking:
        return []
    tools = conversation.callable_tools
    if conversation.tool_choice.mode == "required":
        if len(tools) == 1:
            return [Control.CALL, f"call:{tools[0].name}{{"]
        return [Control.CALL, "call:"]
    schema = conversation.answer_schema
    if tools or not schema or schema.get("nullable"):
        return []
    if schema.get("type") == "object":
        return ["{"]
    if schema.get("type") == "array":
        return ["["]
    return []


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
        # For a tool that is not strict, we promise only that its call can be read.
        parts = Alternatives(tool.parameters, lenient=not tool.strict)
        schema = {"allOf": [parts.root, {"type": "object"}]}
        subject = f"The schema of the tool {tool.name!r}"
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
        param = "tools" if isinstance(syntax, CallSyntax) else None
        try:
            rules = ValueRules(parts, schema, syntax, prefix)
        except Unenforceable as error:
            raise InvalidRequest(f"{subject} cannot be enforced: {error}.", param) from None
        except RecursionError:
            raise InvalidRequest(f"{subject} cannot be enforced: its '$ref's are nested too deeply.", param) from None
        self.lines += rules.lines
        return rules.start

    def _given(self, given: TextGrammar, name: str, subject: str) -> str:
        """Adds a grammar that the client wrote, and returns a reference to it."""
        lark = given.definition
        if given.syntax != "lark":
            lark = f"start: /{regex_to_lark(given.definition, '')}/"
        grammar = {"name": name, "lark_grammar": lark}
        _valid(json.dumps({"grammars": [grammar]}), subject)
        self.grammars.append(grammar)
        return f"@{name}"


def _valid(grammar: str, subject: str) -> str:
    if len(grammar) > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(f"{subject} cannot be enforced: it is too large")
    if problem := _problem_with(grammar):
        raise InvalidRequest(f"{subject} cannot be enforced: {problem}")
    return grammar


@lru_cache(64)
def _problem_with(grammar: str) -> str:
    report = LLMatcher.validate_grammar(grammar)
    # The indented lines are excerpts of our grammar, which the client has never seen.
    problem = " ".join(line for line in report.splitlines() if line and not line[0].isspace())
    return problem.replace("regex parse error:", "a 'pattern' or regex is not supported:")[:_LONGEST_PROBLEM]
