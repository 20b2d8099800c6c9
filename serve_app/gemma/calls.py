"""Turn the text between a call's tokens into a call of a declared tool, if it can be read as one."""

import re
from collections.abc import Sequence

from serve_app.conversation import Tool, ToolCall, new_id
from serve_app.gemma.argument_types import Expected
from serve_app.gemma.arguments import QUOTE, Unreadable, read_arguments
from serve_app.gemma.tool_schema import simplify

_LABEL = re.compile(r"\A\s*(?:call)?\s*:\s*|\A\s*call\s+")
_NAME = re.compile(r"[^{(]*")


class CallReader:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}

    def read(self, text: str, closed: bool) -> ToolCall | None:
        """In `text` the quote token is QUOTE. `closed` is whether the model ended the call with its own token."""
        text = _LABEL.sub("", text)
        exact = [name for name in self._tools if text.startswith(f"{name}{{")]
        written = max(exact, key=len) if exact else _NAME.findall(text)[0]
        try:
            if not written.strip():
                return self._read_envelope(text, closed)
            tool = self._find(written if exact else written.strip(f" \n\"'{QUOTE}"))
            arguments = read_arguments(text[len(written) :], Expected(simplify(tool.parameters)), closed)
        except Unreadable:
            return None
        return ToolCall(tool.name, arguments, new_id("call_"))

    def _read_envelope(self, text: str, closed: bool) -> ToolCall:
        """Other models' form: {"name": ..., "arguments": {...}}."""
        match read_arguments(text, Expected(), closed):
            case {"name": str(name), "arguments": dict(arguments)} | {"name": str(name), "parameters": dict(arguments)}:
                return ToolCall(self._find(name).name, arguments, new_id("call_"))
        raise Unreadable

    def _find(self, written: str) -> Tool:
        """A name may differ in case or separators, or gain or lose a namespace, if only one tool then fits."""
        if written in self._tools:
            return self._tools[written]
        names = [name for name in self._tools if _words(name) == _words(written)]
        names = names or [name for name in self._tools if _ends_with(name, written) or _ends_with(written, name)]
        if len(names) != 1:
            raise Unreadable
        return self._tools[names[0]]


def _words(name: str) -> str:
    return re.sub(r"[-_.: ]", "", name.lower())


def _ends_with(qualified: str, name: str) -> bool:
    return qualified.endswith((f".{name}", f":{name}", f"__{name}"))
