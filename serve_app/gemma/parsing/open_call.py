"""Find where a call ends. Either of its tokens may be missing, and tokens or a thought may stand inside it."""

import re
from collections import Counter
from collections.abc import Sequence

from serve_app.conversation import ToolCall
from serve_app.gemma.parsing.calls import CallReader
from serve_app.gemma.parsing.readings import QUOTE, STRAY
from serve_app.gemma.vocabulary import Control

_SYNTAX = re.compile(rf"[}}\]{QUOTE}]")
_OPENING = re.compile(rf"[\s{STRAY}]*call:")
_MAX_BREAKS = 8  # Each has the call read again from its start.


class OpenCall:
    def __init__(self, reader: CallReader, is_opened: bool = True, earlier: Sequence[str] = ()) -> None:
        """Unless it `is_opened` by its token, it may turn out to be prose.

        `earlier` has the pieces of a call that broke off, and of which this may be the rest.
        """
        self.is_opened = is_opened
        self._reader = reader
        self._earlier = earlier
        self._pieces: list[str] = []  # Adding to one string would copy a long call at every token.
        self._mention = _Mention()
        self._closed_at: int | None = None  # its last closing token
        self._calls: list[ToolCall] = []
        self._quotes_a_call = False

    @property
    def is_closed(self) -> bool:
        return self._closed_at is not None

    @property
    def was_only_quoted(self) -> bool:
        """Whether text has gone on after what looked like a call, so that nothing is gained by holding it."""
        return not self.is_closed and self._mention.is_over

    def add(self, text: str) -> None:
        self._pieces.append(text)
        if not self.is_opened:
            self._mention.add(text)

    def ends_at(self, control: Control, in_thought: bool) -> bool:
        """If not, the token has become a part of it."""
        if control is Control.END_CALL:
            # A call that needs mending waits for what follows, which may show that this was not its end.
            self._closed_at = len(self._text)
            self._calls = self._read_alone(self._text, closed=True, mending=False) or self._read_as_rest(closed=True)
            if self._calls:
                return True
        elif control in (Control.CALL, Control.CHANNEL):
            if not self._in_string or (self._is_just_closed and not self._quotes_a_call) or not self._had_a_token:
                return True
            self._quotes_a_call = True
        elif control is Control.END_CHANNEL and (in_thought or self._is_just_closed):
            return True
        self.add(QUOTE if control is Control.QUOTE else STRAY)
        return False

    def read(self, awaits_result: bool = False) -> tuple[list[ToolCall], str]:
        """Its calls, and any text that followed them."""
        self._calls = self._calls or self._read_as_rest(closed=False)
        if self._calls or not (self.is_opened or self.is_closed or awaits_result):
            return self._calls, ""
        after = self._text[self._closed_at :] if self.is_closed else ""
        if self._is_just_closed or (after and not self._in_string and not _SYNTAX.search(after)):
            return self._read_alone(self._text[: self._closed_at], closed=True), _spelt(after)
        return self._read_alone(self._text, closed=False), ""

    def read_at_limit(self) -> tuple[list[ToolCall], str]:
        return self.read() if self.is_closed and not self._in_string else ([], "")

    def rest_after(self, control: Control) -> "OpenCall | None":
        """For what follows, if this token has ended the call before it could be read and it may yet go on."""
        if not self._had_a_token or self.is_closed or len(self._earlier) == _MAX_BREAKS:
            return None
        return OpenCall(self._reader, control is Control.CALL, [*self._earlier, self._text])

    @property
    def spelt(self) -> str:
        return _spelt(self._text)

    @property
    def abandoned(self) -> str:
        """The text of an earlier call, unless this has turned out to be its rest."""
        return _spelt("".join(self._earlier))

    def _read_alone(self, text: str, closed: bool, mending: bool = True) -> list[ToolCall]:
        """Without its token, a tool's name may be only a word in the rest of another call."""
        return self._reader.read(text, closed, mending) if self.is_opened or _OPENING.match(text) else []

    def _read_as_rest(self, closed: bool) -> list[ToolCall]:
        """The model may as well have given up the earlier call, so the pieces must fit without a mend."""
        if not self._earlier:
            return []
        calls = self._reader.read(STRAY.join([*self._earlier, self._text]), closed, mending=False)
        if calls:
            self._pieces = [*self._earlier, *self._pieces]
            self._earlier = ()
        return calls

    @property
    def _text(self) -> str:
        self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    @property
    def _had_a_token(self) -> bool:
        return self.is_opened or bool(self._earlier)

    @property
    def _in_string(self) -> bool:
        return self._text.count(QUOTE) % 2 == 1

    @property
    def _is_just_closed(self) -> bool:
        return self.is_closed and not _spelt(self._text[self._closed_at :]).strip()


class _Mention:
    """Follows text that may only mention a call, to see when its braces have closed and prose has gone on."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()
        self._after: str | None = None  # the text since the closing brace

    @property
    def is_over(self) -> bool:
        return self._after is not None and not self._seen[QUOTE] and "\n" in self._after.strip()

    def add(self, text: str) -> None:
        body, brace, after = text.rpartition("}")
        seen = self._seen
        seen.update(body + brace)
        if brace:
            is_closed = 0 < seen["{"] <= seen["}"] and not seen['"'] % 2
            self._after = "" if is_closed else None
        seen.update(after)
        if self._after is not None:
            self._after += after


class OpeningFinder:
    """Holds back text that may be the beginning of a call without its opening token."""

    def __init__(self, names: list[str]) -> None:
        self._openings = tuple(f"call:{name}{{" for name in names)
        self._held = ""

    def feed(self, text: str) -> tuple[str, str]:
        """What is surely text, and a call's beginning if one has come."""
        text = self._held + text
        self._held = ""
        for start in (found.start() for found in re.finditer("c(?=all:|al?l?$|$)", text)) if self._openings else ():
            rest = text[start:]
            if rest.startswith(self._openings):
                return text[:start], rest
            if any(opening.startswith(rest) for opening in self._openings):
                self._held = rest
                return text[:start], ""
        return text, ""

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held


def _spelt(text: str) -> str:
    return text.replace(QUOTE, '"').replace(STRAY, "")
