"""Find where a call ends. Either of its tokens may be missing, and tokens or a thought may stand inside it."""

import re
from collections.abc import Sequence

from serve_app.conversation import ToolCall
from serve_app.gemma.parsing.calls import CallReader
from serve_app.gemma.parsing.readings import QUOTE, STRAY
from serve_app.gemma.parsing.unopened import Mention
from serve_app.gemma.vocabulary import Control

_CALL_SYNTAX = re.compile(rf"[}}\]{QUOTE}]")  # Text that has any of these is more of the call, and not prose.
_OPENING = re.compile(rf"[\s{STRAY}]*call:")
_MAX_BREAKS = 8  # Each break makes us read the call again from its start.


class OpenCall:
    def __init__(self, reader: CallReader, is_opened: bool = True, earlier: Sequence[str] = ()) -> None:
        """`is_opened` is whether the call began with its token. If it did not, it may turn out to be prose.

        `earlier` has the pieces of a call that broke off, and of which this may be the rest.
        """
        self.is_opened = is_opened
        self._reader = reader
        self._earlier = earlier
        self._pieces: list[str] = []  # Adding to one string would copy a long call at every token.
        self._mention = Mention()
        self._closed_at: int | None = None  # where in the text its last closing token stands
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
        """Whether this control token ends the call. If it does not, it is added to the call's text."""
        if control is Control.END_CALL:
            # A call that needs mending waits for what follows, which may show that this was not its end.
            self._closed_at = len(self._text)
            self._calls = self._read_alone(self._text, closed=True, mending=False) or self._read_as_rest(closed=True)
            if self._calls:
                return True
        elif control in (Control.CALL, Control.CHANNEL):
            is_inside_a_string = self._had_a_token and self._in_string
            if not is_inside_a_string or (self._is_just_closed and not self._quotes_a_call):
                return True
            self._quotes_a_call = True
        elif control is Control.END_CHANNEL and (in_thought or self._is_just_closed):
            return True
        self.add(QUOTE if control is Control.QUOTE else STRAY)
        return False

    def read(self, awaits_result: bool = False) -> tuple[list[ToolCall], str]:
        """Its calls, and any text that followed them."""
        if not self._calls:
            self._calls = self._read_as_rest(closed=False)
        if self._calls:
            return self._calls, ""
        if not (self.is_opened or self.is_closed or awaits_result):  # No token says that this is a call.
            return [], ""
        if self.is_closed:
            after = self._text[self._closed_at :]
            prose_follows = after and not self._in_string and not _CALL_SYNTAX.search(after)
            if self._is_just_closed or prose_follows:
                return self._read_alone(self._text[: self._closed_at], closed=True), _spelt(after)
        return self._read_alone(self._text, closed=False), ""

    def read_at_limit(self) -> tuple[list[ToolCall], str]:
        """Like `read`, for a reply that the limit has cut. Only a call that was closed counts."""
        if self.is_closed and not self._in_string:
            return self.read()
        return [], ""

    def rest_after(self, control: Control) -> "OpenCall | None":
        """If `control` has broken this call off and it may yet go on, returns the call that collects its rest."""
        if not self._had_a_token or self.is_closed or len(self._earlier) == _MAX_BREAKS:
            return None
        return OpenCall(self._reader, is_opened=control is Control.CALL, earlier=[*self._earlier, self._text])

    @property
    def spelt(self) -> str:
        return _spelt(self._text)

    @property
    def abandoned(self) -> str:
        """The text of an earlier call, unless this has turned out to be its rest."""
        return _spelt("".join(self._earlier))

    def _read_alone(self, text: str, closed: bool, mending: bool = True) -> list[ToolCall]:
        """Without its token, a tool's name may be only a word in the rest of another call."""
        if not self.is_opened and not _OPENING.match(text):
            return []
        return self._reader.read(text, closed, mending)

    def _read_as_rest(self, closed: bool) -> list[ToolCall]:
        """Reads the earlier pieces and this one as one call.

        The model may as well have given up the earlier call, so the pieces must fit without a mend.
        """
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


def _spelt(text: str) -> str:
    return text.replace(QUOTE, '"').replace(STRAY, "")
