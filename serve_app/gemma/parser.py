"""Turn the model's tokens into thoughts, text and calls. It reads one token at a time, so blocks cannot matter."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from serve_app.conversation import Text, Thought, Tool, ToolCall
from serve_app.gemma.arguments import QUOTE
from serve_app.gemma.calls import CallReader
from serve_app.gemma.vocabulary import Control, Vocabulary

Fragment = Text | Thought | ToolCall
_THOUGHT_LABEL = "thought\n"
_CALL_BREAKERS = (Control.END_CALL, Control.CALL, Control.CHANNEL, Control.END_CHANNEL)


class TokenParser(Protocol):
    in_thought: bool
    thinking: bool

    @property
    def in_answer(self) -> bool: ...

    @property
    def between_characters(self) -> bool: ...

    def feed(self, token: int) -> Iterator[Fragment]: ...

    def finish(self, stop_token: int | None) -> Iterator[Fragment]:
        """`stop_token` is None when the limit cut the reply."""


class RawParser:
    """For raw completions: all is text, control tokens too."""

    in_thought = thinking = False
    in_answer = between_characters = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, token: int) -> Iterator[Fragment]:
        if self._vocabulary.control(token):
            yield Text(self._decoder.decode(b"", final=True) + self._vocabulary.piece(token))
        else:
            yield Text(self._decoder.decode(self._vocabulary.bytes_of(token)))

    def finish(self, stop_token: int | None) -> Iterator[Fragment]:
        yield from ()


@dataclass
class _CallsInThought:
    """The model may be calling, or only musing. The end of its turn tells which."""

    latest: list[tuple[ToolCall, str]] = field(default_factory=list)  # nothing has followed these yet
    shown: list[ToolCall] = field(default_factory=list)


class Parser:
    def __init__(
        self,
        vocabulary: Vocabulary,
        tools: Sequence[Tool],
        thinking: bool,
        in_thought: bool = False,
        thoughts_may_call: bool = True,
    ) -> None:
        self.in_thought = in_thought
        self.thinking = thinking  # If not, a thought is held back: it may turn out to be the answer.
        self._vocabulary, self._calls = vocabulary, CallReader(tools)
        self._thoughts_may_call = thoughts_may_call
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._call: list[str] | None = None
        self._held: list[str] = []
        self._pondered = _CallsInThought()
        # A label that is expected next, and how much of it has come. A reply may open with a thought's label alone.
        self._label, self._label_read = "" if in_thought else _THOUGHT_LABEL, ""
        self._unmarked_thought = False

    @property
    def in_answer(self) -> bool:
        return not self.in_thought and self._call is None and not self._unmarked_thought

    @property
    def between_characters(self) -> bool:
        return not self._decoder.getstate()[0]

    def feed(self, token: int) -> Iterator[Fragment]:
        control = self._vocabulary.control(token)
        if control is None:
            yield from self._read_label(self._decoder.decode(self._vocabulary.bytes_of(token)))
            return
        yield from self._read_label(self._decoder.decode(b"", final=True))
        yield from self._end_label(closes_thought=control is Control.END_CHANNEL)
        if self._call is None:
            yield from self._control(control)
        elif control is Control.QUOTE:
            self._call.append(QUOTE)
        elif control in _CALL_BREAKERS:
            yield from self._end_call(closed=control is Control.END_CALL)
            yield from self._control(control)

    def finish(self, stop_token: int | None) -> Iterator[Fragment]:
        cut = stop_token is None
        if not cut:  # The limit may fall inside a character, which is then left out.
            yield from self._read_label(self._decoder.decode(b"", final=True))
        yield from self._end_label(closes_thought=cut and self.in_thought)
        if self._call is not None and not cut:
            yield from self._end_call(closed=False)
        calls = [call for call, _ in self._pondered.latest] or self._pondered.shown
        if calls and stop_token == self._vocabulary.id(Control.RESULT):
            yield from calls
            return
        yield from self._show_pondered()
        if self._held:
            yield (Thought if cut and self.in_thought else Text)("".join(self._held))

    def _control(self, control: Control) -> Iterator[Fragment]:
        match control:
            case Control.CHANNEL:
                self.in_thought, self._label = True, _THOUGHT_LABEL
            case Control.END_CHANNEL:
                self.in_thought = False
                self._held.clear()
            case Control.CALL:
                self._call = []
            case Control.TURN:
                self._label = "model\n"
            case Control.QUOTE:
                yield from self._text('"')

    def _read_label(self, text: str) -> Iterator[Fragment]:
        if self._label:
            text = self._label_read + text
            if len(text) < len(self._label) and self._label.startswith(text):
                self._label_read = text
                return
            if text.startswith(self._label) and self._label == _THOUGHT_LABEL and not self.in_thought:
                self._unmarked_thought = True
            else:
                text = text.removeprefix(self._label)
            self._label = self._label_read = ""
        yield from self._text(text)

    def _end_label(self, closes_thought: bool) -> Iterator[Fragment]:
        """Held text that no end of a thought follows was part of the answer after all."""
        text, self._label, self._label_read = self._label_read, "", ""
        if self._unmarked_thought:
            text, self._unmarked_thought, self._held = "".join(self._held), False, []
            if closes_thought:
                yield from [Thought(text.removeprefix(_THOUGHT_LABEL))] if self.thinking else []
                return
        if not (closes_thought and (self.in_thought or text == _THOUGHT_LABEL.strip())):
            yield from self._text(text)

    def _text(self, text: str) -> Iterator[Fragment]:
        if self._call is not None:
            self._call.append(text)
        elif self.in_thought and self._pondered.latest and text.isspace():
            call, spelt = self._pondered.latest[-1]
            self._pondered.latest[-1] = call, spelt + text
        elif text:
            yield from () if text.isspace() else self._show_pondered()
            yield from self._say(text, self.in_thought)

    def _say(self, text: str, as_thought: bool) -> Iterator[Fragment]:
        if self._unmarked_thought or (as_thought and not self.thinking):
            self._held += [text] if self.in_thought or self._unmarked_thought else []
        else:
            yield (Thought if as_thought else Text)(text)

    def _end_call(self, closed: bool) -> Iterator[Fragment]:
        text, self._call = "".join(self._call or []), None
        call, spelt = self._calls.read(text, closed), text.replace(QUOTE, '"')
        if call is None or (self.in_thought and not self._thoughts_may_call):
            yield from self._text(spelt)
        elif self.in_thought:
            self._pondered.latest.append((call, spelt))
        else:
            yield from self._show_pondered()
            self._pondered, self._thoughts_may_call = _CallsInThought(), False
            yield call

    def _show_pondered(self) -> Iterator[Fragment]:
        latest, self._pondered.latest = self._pondered.latest, []
        for call, spelt in latest:
            self._pondered.shown.append(call)
            yield from self._say(spelt, as_thought=True)
