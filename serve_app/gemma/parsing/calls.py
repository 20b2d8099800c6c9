"""Turn the text between a call's tokens into calls of declared tools, if it can be read in only one way."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache

from serve_app.conversation import JsonObject, Tool, ToolCall, new_id
from serve_app.gemma.json_schema.alternatives import Unenforceable
from serve_app.gemma.parsing.argument_types import Expected
from serve_app.gemma.parsing.arguments import ArgumentReader
from serve_app.gemma.parsing.conforming import conformed
from serve_app.gemma.parsing.containers import built
from serve_app.gemma.parsing.readings import MEND, QUOTE, STRAY, Reading, Unreadable, only_way

_LABEL = re.compile(rf"[\s{STRAY}]*(?:(?:call)?[\s{STRAY}]*:\s*|call\s+)?")  # `call:`, or what is left of it
_NAME = re.compile(r"[^{(]{0,600}")
_AROUND_A_NAME = f" \n\"'{QUOTE}{STRAY}"
_NAME_SEPARATORS = re.compile(r"[-_.: ]")
_NEXT_CALL = re.compile(rf"[\s,;{STRAY}]*(?=(call\s*:)?[\w.:-]+\s*[{{(])")
_ENDING = re.compile(rf"[\s,;{STRAY}]*+(?P<spare_closers>[\s}})\];{STRAY}]*+)")
_OPTIONAL_ENVELOPE_KEYS = {"id", "type", "index"}
_MAX_CALLS = 128
# Most damaged calls have one slip, and a search that allows no more is much smaller. It finds the same winner.
_MAX_COSTS = (0, MEND, math.inf)


class CallReader:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._expected = cache(lambda name: Expected.of(self._tools[name].parameters))

    def read(self, text: str, closed: bool, mending: bool = True) -> list[ToolCall]:
        """`closed` is whether the model ended the text with its own token. What is well formed is never mended."""
        max_costs = _MAX_COSTS if mending else (0,)
        try:
            for max_cost in max_costs:
                reader = ArgumentReader(text, closed, max_cost)
                readings = list(self._calls(text, 0, reader, count=1))
                if readings:
                    return self._tool_calls(only_way(readings))
        except (Unreadable, Unenforceable, RecursionError):
            pass
        return []

    def _tool_calls(self, found: list[tuple[str, JsonObject]]) -> list[ToolCall]:
        calls = []
        for name, written in found:
            arguments = conformed(written, self._expected(name))
            if isinstance(arguments, dict):
                calls.append(ToolCall(name, arguments, new_id("call_")))
        return calls

    def _calls(self, text: str, at: int, reader: ArgumentReader, count: int) -> Iterator[Reading]:
        """Readings of the text from `at` to its end. Each one's value lists a name and arguments for every call."""
        at = _end_of(_LABEL, text, at)
        written, name = self._name_at(text, at)
        if written and not name:
            return
        expected = self._expected(name) if name else Expected.of({})
        for arguments in reader.arguments(at + len(written), expected):
            for rest in self._later_calls(text, arguments.end, reader, count):
                if arguments.cost + rest.cost > reader.max_cost:
                    continue
                first = built(arguments, mending=reader.max_cost > 0)
                if name:
                    yield first.then(rest, [(name, first.value), *rest.value])
                elif call := self._from_envelope(first.value):
                    yield first.then(rest, [call, *rest.value])

    def _later_calls(self, text: str, at: int, reader: ArgumentReader, count: int) -> Iterator[Reading]:
        if ending := _ENDING.fullmatch(text, at):
            cost = MEND if ending["spare_closers"] else 0
            yield Reading([], len(text), cost)
            return
        following = _NEXT_CALL.match(text, at)
        if following and count < _MAX_CALLS:
            yield from self._calls(text, following.end(), reader, count + 1)

    def _name_at(self, text: str, at: int) -> tuple[str, str | None]:
        """What the model wrote for a name, if anything, and the tool that this stands for."""
        exact = [name for name in self._tools if text.startswith(f"{name}{{", at)]
        if exact:
            name = max(exact, key=len)
            return name, name
        written = text[at : _end_of(_NAME, text, at)]
        if not written.strip():
            return "", None
        if written.count(QUOTE) % 2 and STRAY in written:  # A string has opened, and only quotes a call.
            return written, None
        return written, self._find(written.strip(_AROUND_A_NAME))

    def _from_envelope(self, envelope: JsonObject) -> tuple[str, JsonObject] | None:
        """Reads the form in which other models write a call: {"name": ..., "arguments": {...}}."""
        written = envelope.get("name")
        arguments = envelope.get("arguments", envelope.get("parameters"))
        has_other_keys = len(envelope.keys() - _OPTIONAL_ENVELOPE_KEYS) != 2
        if has_other_keys or not isinstance(written, str) or not isinstance(arguments, dict):
            return None
        name = self._find(written)
        if not name:
            return None
        return name, arguments

    def _find(self, written: str) -> str | None:
        """A name may differ in case or separators, or gain or lose a namespace, if only one tool then fits."""
        if written in self._tools:
            return written
        names = [name for name in self._tools if _words(name) == _words(written)]
        if not names:
            names = [name for name in self._tools if _ends_with(name, written) or _ends_with(written, name)]
        return names[0] if len(names) == 1 else None


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _words(name: str) -> str:
    return _NAME_SEPARATORS.sub("", name.lower())


def _ends_with(qualified: str, name: str) -> bool:
    return qualified.endswith((f".{name}", f":{name}", f"__{name}"))
