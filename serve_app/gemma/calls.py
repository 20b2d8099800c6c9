"""Turn the text between a call's tokens into calls of declared tools, if it can be read in only one way."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from serve_app.conversation import Tool, ToolCall, new_id
from serve_app.gemma.argument_types import Expected
from serve_app.gemma.arguments import ArgumentReader
from serve_app.gemma.conforming import conformed
from serve_app.gemma.readings import MEND, QUOTE, STRAY, Reading, Unreadable, only_way
from serve_app.gemma.schema_parts import Unenforceable

_LABEL = re.compile(rf"[\s{STRAY}]*(?:(?:call)?[\s{STRAY}]*:\s*|call\s+)?")
_NAME = re.compile(r"[^{(]{0,600}")
_NEXT_CALL = re.compile(rf"[\s,;{STRAY}]*(?=(call\s*:)?[\w.:-]+\s*[{{(])")
_ENDING = re.compile(rf"[\s,;{STRAY}]*([\s}})\];{STRAY}]*)")
_MAX_CALLS = 128


class CallReader:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._expected = cache(lambda name: Expected.of(self._tools[name].parameters))

    def read(self, text: str, closed: bool, mending: bool = True) -> list[ToolCall]:
        """`closed` is whether the model ended the text with its own token. What is well formed is never mended."""
        for mends in (False, True)[: 1 + mending]:
            try:
                if readings := list(self._calls(text, 0, ArgumentReader(text, closed, mends), mends, 1)):
                    found = [(name, conformed(each, self._expected(name))) for name, each in only_way(readings)]
                    return [ToolCall(name, each, new_id("call_")) for name, each in found if isinstance(each, dict)]
            except (Unreadable, Unenforceable, RecursionError):
                break
        return []

    def _calls(self, text: str, at: int, reader: ArgumentReader, mending: bool, count: int) -> Iterator[Reading]:
        for first in self._call(text, at, reader):
            ending, following = _ENDING.fullmatch(text, first.end), _NEXT_CALL.match(text, first.end)
            if ending and (mending or not ending[1]):
                yield first.then(Reading(None, len(text)), [first.value], MEND * bool(ending[1]))
            elif following and count < _MAX_CALLS:
                for rest in self._calls(text, following.end(), reader, mending, count + 1):
                    yield first.then(rest, [first.value, *rest.value])

    def _call(self, text: str, at: int, reader: ArgumentReader) -> Iterator[Reading]:
        at = _end_of(_LABEL, text, at)
        exact = [name for name in self._tools if text.startswith(f"{name}{{", at)]
        written = max(exact, key=len) if exact else text[at : _end_of(_NAME, text, at)]
        if not written.strip():
            yield from self._in_envelope(at, reader)
        elif name := self._find(written if exact else written.strip(f" \n\"'{QUOTE}{STRAY}")):
            for each in reader.arguments(at + len(written), self._expected(name)):
                yield replace(each, value=(name, each.value))

    def _in_envelope(self, at: int, reader: ArgumentReader) -> Iterator[Reading]:
        """Other models' form: {"name": ..., "arguments": {...}}."""
        for each in reader.arguments(at, Expected.of({})):
            match each.value:
                case {"name": str(written), "arguments": dict(given)} | {
                    "name": str(written),
                    "parameters": dict(given),
                }:
                    if len(each.value.keys() - {"id", "type", "index"}) == 2 and (name := self._find(written)):
                        yield replace(each, value=(name, given))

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
