"""Give the parser's fragments their boundaries: which part is open, and where a stop string ends the answer."""

from collections.abc import Sequence
from itertools import accumulate

from serve_app.conversation import Text, ToolCall
from serve_app.events import Called, Closed, Delta, Event, Logprob, Opened, PartKind
from serve_app.gemma.parsing.parser import Fragment
from serve_app.generation.stops import StopFinder


class PartWriter:
    def __init__(self, stops: Sequence[str]) -> None:
        self.calls = 0
        self.stops_apply = True
        self._stops = StopFinder(stops)
        self._events: list[Event] = []
        self._open: PartKind | None = None
        self._written: list[str] = []
        # Whitespace alone opens no part: around calls and in an empty thought it is only formatting.
        self._blank: dict[PartKind, str] = {"thought": "", "text": ""}
        self._logprobs: list[Logprob] = []

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def take(self) -> list[Event]:
        events = self._events
        self._events = []
        return events

    def note(self, logprob: Logprob) -> None:
        """Of a token whose text is about to be added."""
        self._logprobs.append(logprob)

    def add(self, fragment: Fragment) -> None:
        if self.stop_string is not None:
            return
        if isinstance(fragment, Text):
            text = fragment.text
            if self.stops_apply:
                text = self._stops.feed(text)
            self._write("text", text)
            return
        self._write("text", self._stops.flush())
        if isinstance(fragment, ToolCall):
            self._close()
            self._blank["text"] = ""
            self._logprobs = []
            self._events.append(Called(fragment))
            self.calls += 1
        else:
            self._write("thought", fragment.text)

    def finish(self, cut: bool) -> None:
        self._write("text", self._stops.flush())
        if self._blank["text"] and not self.calls and self._open is None:
            self._begin("text")  # It is all the answer that there is.
        if self._logprobs and self._open == "text":
            self._delta("text", "")
        self._close(cut)

    def _write(self, kind: PartKind, text: str) -> None:
        if kind == self._open:
            if text:
                self._delta(kind, text)
            return
        self._blank[kind] += text
        if text.strip():
            self._begin(kind)

    def _begin(self, kind: PartKind) -> None:
        self._close()
        text = self._blank[kind]
        self._open = kind
        self._blank[kind] = ""
        self._events.append(Opened(kind))
        self._delta(kind, text)

    def _delta(self, kind: PartKind, text: str) -> None:
        """One for each block, however many tokens it has."""
        self._written.append(text)
        logprobs = self._ready_logprobs(text) if kind == "text" else []
        if self._events and isinstance(last := self._events[-1], Delta):
            self._events[-1] = Delta(kind, last.text + text, last.logprobs + logprobs)
        else:
            self._events.append(Delta(kind, text, logprobs))

    def _ready_logprobs(self, text: str) -> list[Logprob]:
        """All, but for those of text that is held back or that a stop string has cut off."""
        count = len(self._logprobs)
        if self._stops.held or self.stop_string is not None:
            ends = accumulate(len(each.piece) if each.is_in_text else 0 for each in self._logprobs)
            count = sum(end <= len(text.encode()) for end in ends)
        ready = self._logprobs[:count]
        self._logprobs = self._logprobs[count:]
        return ready

    def _close(self, cut: bool = False) -> None:
        if self._open:
            self._events.append(Closed(self._open, "".join(self._written), cut))
        self._open = None
        self._written = []
