"""Turn the model's tokens into thoughts, text and calls. It reads one token at a time, so blocks cannot matter."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from serve_app.conversation import Text, Thought, Tool, ToolCall
from serve_app.gemma.parsing.calls import CallReader
from serve_app.gemma.parsing.open_call import OpenCall, OpeningFinder
from serve_app.gemma.vocabulary import Control, Vocabulary

Fragment = Text | Thought | ToolCall
_THOUGHT_LABEL = "thought\n"
# After the token that opens a thought, the label need not be exact.
_ANY_LABEL = re.compile(
    r"\s*(?:(?i:thoughts?|thinking|analysis|reasoning)[ \t]*(?::\s?|\r?\n|\Z)|thought(?: |(?=[A-Z])))"
)
_LONGEST_LABEL = 14


class TokenParser(Protocol):
    in_thought: bool
    thinking: bool
    is_raw: bool  # whether control tokens are part of the text

    @property
    def in_answer(self) -> bool: ...

    @property
    def can_be_interrupted(self) -> bool: ...

    def feed(self, token: int) -> Iterator[Fragment]: ...

    def finish(self, stop_token: int | None) -> Iterator[Fragment]:
        """`stop_token` is None when the limit cut the reply."""


class RawParser:
    """For raw completions: all is text, control tokens too."""

    in_thought = thinking = False
    in_answer = can_be_interrupted = is_raw = True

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
    is_raw = False

    def __init__(
        self,
        vocabulary: Vocabulary,
        tools: Sequence[Tool],
        thinking: bool,
        in_thought: bool = False,
        calls_are_free: bool = True,
    ) -> None:
        """Unless `calls_are_free`, a grammar puts each call in its place, and nothing elsewhere is one."""
        self.in_thought = in_thought
        self.thinking = thinking  # If not, a thought is held back: it may turn out to be the answer.
        self._was_asked_to_think = thinking  # It stays so when a spent budget turns `thinking` off.
        self._vocabulary = vocabulary
        self._calls = CallReader(tools)
        self._thoughts_may_call = self._may_be_unopened = calls_are_free
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._call: OpenCall | None = None
        self._after_thought: OpenCall | None = None  # the rest of a call that the open thought has broken into
        self._openings = OpeningFinder([tool.name for tool in tools])
        self._held: list[str] = []
        self._pondered = _CallsInThought()
        # A label that is expected next, and how much of it has come. A reply may open with a thought's label alone.
        self._label = "" if in_thought else _THOUGHT_LABEL
        self._label_read = ""
        self._unmarked_thought = False

    @property
    def in_answer(self) -> bool:
        return not self.in_thought and not (self._call and self._call.is_opened) and not self._unmarked_thought

    @property
    def can_be_interrupted(self) -> bool:
        """Not within a character or a call."""
        return not self._decoder.getstate()[0] and (self._call is None or self._call.is_closed)

    def feed(self, token: int) -> Iterator[Fragment]:
        control = self._vocabulary.control(token)
        if control is None:
            yield from self._read_label(self._decoder.decode(self._vocabulary.bytes_of(token)))
            return
        yield from self._read_label(self._decoder.decode(b"", final=True))
        yield from self._end_label(closes_thought=control is Control.END_CHANNEL)
        yield from self._prose(self._openings.flush())
        if self._call and self._call.ends_at(control, self.in_thought):
            calls, after = self._call.read()
            if not calls and not self.in_thought and (rest := self._call.rest_after(control)):
                self._break_call(control, rest)
                return
            yield from self._end_call(calls, after)
        if self._call is None:
            yield from self._control(control)

    def finish(self, stop_token: int | None) -> Iterator[Fragment]:
        cut = stop_token is None
        if not cut:  # The limit may fall inside a character, which is then left out.
            yield from self._read_label(self._decoder.decode(b"", final=True))
        yield from self._end_label(closes_thought=cut and self.in_thought)
        yield from self._prose(self._openings.flush())
        awaits_result = stop_token == self._vocabulary.id(Control.RESULT)
        if self._call and not cut:
            yield from self._end_call(*self._call.read(awaits_result))
        elif self._call and (self._call.is_closed or not self._call.is_opened):
            yield from self._end_call(*self._call.read_at_limit())
        if self._after_thought and not cut:
            yield Text(self._after_thought.abandoned)
        calls = [call for call, _ in self._pondered.latest] or self._pondered.shown
        if calls and awaits_result:
            yield from calls
            return
        yield from self._show_pondered()
        if self._held:
            is_reasoning = cut and self.in_thought and self._was_asked_to_think
            yield (Thought if is_reasoning else Text)("".join(self._held))

    def _break_call(self, control: Control, rest: OpenCall) -> None:
        """A thought, or a second opening token, has come in the middle of a call."""
        if control is Control.CHANNEL:
            self._call = None
            self._after_thought = rest
            self._open_thought()
        else:
            self._call = rest

    def _open_thought(self) -> None:
        self.in_thought = True
        self._label = _THOUGHT_LABEL

    def _leave_thought(self) -> None:
        self.in_thought = False
        self._held.clear()
        self._call = self._after_thought
        self._after_thought = None

    def _control(self, control: Control) -> Iterator[Fragment]:
        match control:
            case Control.CHANNEL:
                self._open_thought()
            case Control.END_CHANNEL:
                self._leave_thought()
            case Control.CALL:
                self._call = OpenCall(self._calls)
            case Control.TURN:
                self._label = "model\n"
            case Control.QUOTE:
                yield from self._text('"')

    def _read_label(self, text: str) -> Iterator[Fragment]:
        if self._label == _THOUGHT_LABEL and self.in_thought:
            self._label_read += text
            if "\n" not in self._label_read.lstrip() and len(self._label_read) < _LONGEST_LABEL:
                return
            text = self._after_label(self._label_read)
            self._label = ""
            self._label_read = ""
        elif self._label:
            text = self._label_read + text
            if len(text) < len(self._label) and self._label.startswith(text):
                self._label_read = text
                return
            if text.startswith(self._label) and self._label == _THOUGHT_LABEL:
                self._unmarked_thought = True
            else:
                text = text.removeprefix(self._label)
            self._label = self._label_read = ""
        yield from self._text(text)

    def _end_label(self, closes_thought: bool) -> Iterator[Fragment]:
        """Held text that no end of a thought follows was part of the answer after all."""
        awaited_label = bool(self._label)
        text = self._label_read
        self._label = ""
        self._label_read = ""
        if self._unmarked_thought:
            text = "".join(self._held)
            self._unmarked_thought = False
            self._held = []
            if closes_thought:
                yield from [Thought(text.removeprefix(_THOUGHT_LABEL))] if self.thinking else []
                return
        if self.in_thought and awaited_label:
            is_cut_label = bool(text) and _THOUGHT_LABEL.startswith(text)
            yield from self._text("" if is_cut_label else self._after_label(text))
        elif not (closes_thought and text == _THOUGHT_LABEL.strip()):
            yield from self._text(text)

    def _after_label(self, text: str) -> str:
        """In the middle of a call, a token that no label follows is a stray one, and opens no thought."""
        if label := _ANY_LABEL.match(text):
            return text[label.end() :]
        if self._after_thought:
            self._leave_thought()
        return text

    def _text(self, text: str) -> Iterator[Fragment]:
        if self._call:
            self._call.add(text)
            if "\n" in text and self._call.was_only_quoted:
                yield from self._end_call([], "")
        elif self.in_answer and self._may_be_unopened:
            text, opening = self._openings.feed(text)
            yield from self._prose(text)
            if opening:
                self._call = OpenCall(self._calls, is_opened=False)
                self._call.add(opening)
        else:
            yield from self._prose(text)

    def _prose(self, text: str) -> Iterator[Fragment]:
        if self.in_thought and self._pondered.latest and text.isspace():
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

    def _end_call(self, calls: list[ToolCall], after: str) -> Iterator[Fragment]:
        assert self._call
        yield from self._prose(self._call.abandoned)
        spelt = self._call.spelt
        self._call = None
        if not calls or (self.in_thought and not self._thoughts_may_call):
            yield from self._prose(spelt)
            return
        if self.in_thought:
            spelt = spelt.removesuffix(after)
            self._pondered.latest += [(call, spelt if call is calls[0] else "") for call in calls]
        else:
            yield from self._show_pondered()
            self._pondered = _CallsInThought()
            self._thoughts_may_call = False
            yield from calls
        yield from self._prose(after)

    def _show_pondered(self) -> Iterator[Fragment]:
        latest = self._pondered.latest
        self._pondered.latest = []
        for call, spelt in latest:
            self._pondered.shown.append(call)
            yield from self._say(spelt, as_thought=True)
