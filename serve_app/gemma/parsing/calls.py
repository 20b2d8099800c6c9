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

_LABEL = re.compile(rf"[\s{STRAY}]*(?:(?:call)?[\s{STRAY}]*:\s*|call\s+)?")
_NAME = re.compile(r"[^{(]{0,600}")
_NEXT_CALL = re.compile(rf"[\s,;{STRAY}]*(?=(call\s*:)?[\w.:-]+\s*[{{(])")
_ENDING = re.compile(rf"[\s,;{STRAY}]*+([\s}})\];{STRAY}]*+)")
_MAX_CALLS = 128
# Most damaged calls have one slip, and a search that allows no more is much smaller. It finds the same winner.
_MAX_COSTS = (0, MEND, math.inf)


class CallReader:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._expected = cache(lambda name: Expected.of(self._tools[name].parameters))

    def read(self, text: str, closed: bool, mending: bool = True) -> list[ToolCall]:
        """`closed` is whether the model ended the text with its own token. What is well formed is never mended."""
        for max_cost in _MAX_COSTS if mending else (0,):
            try:
                if readings := list(self._calls(text, 0, ArgumentReader(text, closed, max_cost), 1)):
                    found = [(name, conformed(each, self._expected(name))) for name, each in only_way(readings)]
                    return [ToolCall(name, each, new_id("call_")) for name, each in found if isinstance(each, dict)]
            except (Unreadable, Unenforceable, RecursionError):
                break
        return []

    def _calls(self, text: str, at: int, reader: ArgumentReader, count: int) -> Iterator[Reading]:
        at = _end_of(_LABEL, text, at)
        written, name = self._name_at(text, at)
        if written and not name:
            return
        for arguments in reader.arguments(at + len(written), self._expected(name) if name else Expected.of({})):
            for rest in self._later_calls(text, arguments.end, reader, count):
                if arguments.cost + rest.cost > reader.max_cost:
                    continue
                first = built(arguments, mending=reader.max_cost > 0)
                if call := (name, first.value) if name else self._from_envelope(first.value):
                    yield first.then(rest, [call, *rest.value])

    def _later_calls(self, text: str, at: int, reader: ArgumentReader, count: int) -> Iterator[Reading]:
        if ending := _ENDING.fullmatch(text, at):
            yield Reading([], len(text), MEND * bool(ending[1]))
        elif count < _MAX_CALLS and (following := _NEXT_CALL.match(text, at)):
            yield from self._calls(text, following.end(), reader, count + 1)

    def _name_at(self, text: str, at: int) -> tuple[str, str | None]:
        """What the model wrote for a name, if anything, and the tool that this stands for."""
        if exact := [name for name in self._tools if text.startswith(f"{name}{{", at)]:
            name = max(exact, key=len)
            return name, name
        written = text[at : _end_of(_NAME, text, at)]
        if not written.strip():
            return "", None
        if written.count(QUOTE) % 2 and STRAY in written:  # A string has opened, and only quotes a call.
            return written, None
        return written, self._find(written.strip(f" \n\"'{QUOTE}{STRAY}"))

    def _from_envelope(self, envelope: JsonObject) -> tuple[str, JsonObject] | None:
        """Other models' form: {"name": ..., "arguments": {...}}."""
        written = envelope.get("name")
        arguments = envelope.get("arguments", envelope.get("parameters"))
        has_other_keys = len(envelope.keys() - {"id", "type", "index"}) != 2
        if has_other_keys or not isinstance(written, str) or not isinstance(arguments, dict):
            return None
        name = self._find(written)
        return (name, arguments) if name else None

    def _find(self, written: str) -> str | None:
        """A name may differ in case or separators, or gain or lose a namespace, if only one tool then fits."""
        if written in self._tools:
            return written
        names = [name for name in self._tools if _words(name) == _words(written)]
        names = names or [name for name in self._tools if _ends_with(name, written) or _ends_with(written, name)]
        return names[0] if len(names) == 1 else None


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _words(name: str) -> str:
    return re.sub(r"[-_.: ]", "", name.lower())


def _ends_with(qualified: str, name: str) -> bool:
    return qualified.endswith((f".{name}", f":{name}", f"__{name}"))
