"""Turn the model's tokens into thoughts, text and calls. It reads one token at a time, so blocks cannot matter."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from serve_app.conversation import Text, Thought, Tool, ToolCall
from serve_app.gemma.parsing.calls import CallReader
from serve_app.gemma.parsing.open_call import OpenCall
from serve_app.gemma.parsing.unopened import OpeningFinder
from serve_app.gemma.vocabulary import Control, Vocabulary

Fragment = Text | Thought | ToolCall
# A label is the word that follows the token which opens a thought or a turn. Clients never see it.
_THOUGHT_LABEL = "thought\n"
_TURN_LABEL = "model\n"
# After the token that opens a thought, the label need not be exact.
_ANY_LABEL = re.compile(
    r"\s*(?:(?i:thoughts?|thinking|analysis|reasoning)[ \t]*(?::\s?|\r?\n|\Z)|thought(?: |(?=[A-Z])))"
)
_LONGEST_LABEL = 14  # characters


class TokenParser(Protocol):
    in_thought: bool
    failed_calls: int  # that were opened, and could not be read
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

    in_thought = False
    failed_calls = 0
    thinking = False
    in_answer = True
    can_be_interrupted = True
    is_raw = True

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

    latest: list[tuple[ToolCall, str]] = field(default_factory=list)  # Nothing has followed these. Each has its text.
    shown: list[ToolCall] = field(default_factory=list)  # More followed these, so their text went out as thought.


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
        # A spent budget turns `thinking` off, but not this. Under a grammar, a thought's free text can be no answer.
        self._cut_thought_is_reasoning = thinking or not calls_are_free
        self._vocabulary = vocabulary
        self.failed_calls = 0
        self._calls = CallReader(tools)
        self._thoughts_may_call = calls_are_free
        self._may_be_unopened = calls_are_free
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._call: OpenCall | None = None
        self._after_thought: OpenCall | None = None  # the rest of a call that the open thought has broken into
        self._openings = OpeningFinder([tool.name for tool in tools])
        self._held: list[str] = []  # text that may still prove to be either a thought or the answer
        self._pondered = _CallsInThought()
        # A label that is expected next, and how much of it has come. A reply may open with a thought's label alone.
        self._label = "" if in_thought else _THOUGHT_LABEL
        self._label_read = ""
        self._unmarked_thought = False  # whether a thought's label has come without its token

    @property
    def in_answer(self) -> bool:
        return not self.in_thought and not (self._call and self._call.is_opened) and not self._unmarked_thought

    @property
    def can_be_interrupted(self) -> bool:
        """False in the middle of a character or of a call."""
        unfinished_bytes, _ = self._decoder.getstate()
        return not unfinished_bytes and (self._call is None or self._call.is_closed)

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
            rest = self._call.rest_after(control)
            if rest and not calls and not self.in_thought:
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
        pondered = [call for call, _ in self._pondered.latest] or self._pondered.shown
        if pondered and awaits_result:  # The model waits for a result, so it meant the calls in its thought.
            yield from pondered
            return
        yield from self._show_pondered()
        if not self._held:
            return
        if cut and self.in_thought and self._cut_thought_is_reasoning:
            yield Thought("".join(self._held))
        else:  # The model never left its thought, so that was its answer.
            yield Text("".join(self._held))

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
                self._label = _TURN_LABEL
            case Control.QUOTE:
                yield from self._text('"')

    def _read_label(self, text: str) -> Iterator[Fragment]:
        """Passes text on, without any label that is expected. Text is held back while it may still become one."""
        if not self._label:
            yield from self._text(text)
            return
        self._label_read += text
        if self._label_may_grow():
            return
        label, text = self._take_label()
        if label != _THOUGHT_LABEL:
            text = text.removeprefix(label)
        elif self.in_thought:
            text = self._after_label(text)
        elif text.startswith(label):
            self._unmarked_thought = True
        yield from self._text(text)

    def _label_may_grow(self) -> bool:
        read = self._label_read
        if self._label == _THOUGHT_LABEL and self.in_thought:
            return "\n" not in read.lstrip() and len(read) < _LONGEST_LABEL
        return len(read) < len(self._label) and self._label.startswith(read)

    def _take_label(self) -> tuple[str, str]:
        """Stops waiting for a label. Returns the one that was expected, and the text that was held back for it."""
        taken = self._label, self._label_read
        self._label = ""
        self._label_read = ""
        return taken

    def _end_label(self, closes_thought: bool) -> Iterator[Fragment]:
        """Releases text that was held back for a label, now that a control token or the reply's end has come."""
        label, text = self._take_label()
        if self._unmarked_thought:  # It was a thought only if it is closed like one. Else it is part of the answer.
            text = "".join(self._held)
            self._unmarked_thought = False
            self._held = []
            if closes_thought:
                if self.thinking:
                    yield Thought(text.removeprefix(_THOUGHT_LABEL))
                return
        if self.in_thought and label:
            is_cut_label = text and _THOUGHT_LABEL.startswith(text)
            if not is_cut_label:
                yield from self._text(self._after_label(text))
        elif not (closes_thought and text == _THOUGHT_LABEL.strip()):
            yield from self._text(text)

    def _after_label(self, text: str) -> str:
        """The text without its label. A thought that breaks into a call and has no label was only a stray token."""
        if label := _ANY_LABEL.match(text):
            return text[label.end() :]
        if self._after_thought:
            self._leave_thought()
        return text

    def _text(self, text: str) -> Iterator[Fragment]:
        """Gives text to the open call if there is one, and else looks in it for the beginning of a call."""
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
        """Handles text that belongs to no call. If it follows calls in a thought, their text is shown before it."""
        if self.in_thought and self._pondered.latest and text.isspace():
            call, spelt = self._pondered.latest[-1]
            self._pondered.latest[-1] = call, spelt + text
        elif text:
            if self._pondered.latest and not text.isspace():
                yield from self._show_pondered()
            yield from self._say(text, self.in_thought)

    def _say(self, text: str, as_thought: bool) -> Iterator[Fragment]:
        if self._unmarked_thought:
            self._held.append(text)
        elif not as_thought:
            yield Text(text)
        elif self.thinking:
            yield Thought(text)
        elif self.in_thought:  # Nobody asked for this thought. It is dropped once it closes.
            self._held.append(text)

    def _end_call(self, calls: list[ToolCall], after: str) -> Iterator[Fragment]:
        assert self._call
        yield from self._prose(self._call.abandoned)
        spelt = self._call.spelt
        if self._call.is_opened and not calls and not self.in_thought:
            self.failed_calls += 1
        self._call = None
        if not calls or (self.in_thought and not self._thoughts_may_call):
            yield from self._prose(spelt)
            return
        if self.in_thought:
            first, *others = calls  # They share one text, which must be shown only once.
            self._pondered.latest.append((first, spelt.removesuffix(after)))
            self._pondered.latest += [(call, "") for call in others]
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
