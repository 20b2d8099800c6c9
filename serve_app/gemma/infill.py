"""Fill in the middle. The model has no tokens for that, so it is asked in words, and its reply is trimmed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from serve_app.conversation import Conversation, Message, Text
from serve_app.gemma.parsing.parser import Fragment, Parser
from serve_app.gemma.vocabulary import Vocabulary

INSTRUCTION = (
    "The user's file has a gap, marked <GAP>. Reply with exactly the text that belongs in the gap. "
    "Do not repeat the text around it, explain it, or put it in a code fence."
)
GAP = "<GAP>"
_INTRODUCTION = r"\s*(?:(?:Here|Sure)\b[^\n]*:\s*\n)?"
# After its backticks, a fence has either a language and a line end, or the text and more backticks on the same line.
_CODE_FENCE = r"(?P<backticks>`{3,})(?:[\w+#.-]*[ \t]*\n|(?=[^\n`]+(?P=backticks)))"
_OPENING_FENCE = re.compile(rf"{_INTRODUCTION}(?:{_CODE_FENCE}|<FILE>\n)")
_BEFORE_A_FENCE = re.compile(rf"{_INTRODUCTION}(`{{0,2}}|`{{3,}}[^\n]*)")  # a reply that may still become one
_SURE_OVERLAP = 12  # characters. A shorter one counts as a repeat only if it is a whole line.


@dataclass(frozen=True)
class Gap:
    prefix: str
    suffix: str
    other_files: Sequence[tuple[str, str]] = ()  # names and texts

    @property
    def conversation(self) -> Conversation:
        """The other files are in the system turn, which stays in the prefix cache while the user types."""
        context = [Text(f"Another file, {name}:\n{text}") for name, text in self.other_files]
        file = Text(f"<FILE>\n{self.prefix}{GAP}{self.suffix}</FILE>")  # Without tags its ends would be trimmed.
        return Conversation([Message("system", [Text(INSTRUCTION), *context]), Message("user", [file])])

    def middle(self, reply: str, whole: bool) -> str:
        """The reply without a fence or a repeat of either side. Until it is `whole`, only as much as is certain."""
        trimmed = self._with_line_feeds._trimmed(_line_feeds(reply), whole)
        return self._with_own_line_ends(trimmed)

    def stops(self, given: Sequence[str]) -> list[str]:
        """Stop strings are looked for in the middle, so they need its line ends."""
        return [self._with_own_line_ends(_line_feeds(each)) for each in given]

    @cached_property
    def _with_line_feeds(self) -> "Gap":
        """The model may answer with either line end, whichever the file has."""
        return Gap(_line_feeds(self.prefix), _line_feeds(self.suffix))

    @cached_property
    def _is_crlf(self) -> bool:
        file = self.prefix + self.suffix
        return 2 * file.count("\r\n") > file.count("\n")

    def _with_own_line_ends(self, text: str) -> str:
        return text.replace("\n", "\r\n") if self._is_crlf else text

    def _trimmed(self, reply: str, whole: bool) -> str:
        if fence := _OPENING_FENCE.match(reply):
            reply, is_closed = _inside(fence)
            whole = whole or is_closed
        elif not whole and _BEFORE_A_FENCE.fullmatch(reply):
            return ""
        if not whole:
            reply = reply.rstrip("` \t\r\n")  # It may be the closing fence, or lead to the suffix.
            if reply in self.prefix:
                return ""
        reply = reply[self._repeated_prefix(reply) :]
        return reply[: self._start_of_suffix(reply, whole)]

    def _repeated_prefix(self, reply: str) -> int:
        """How many of the reply's first characters only repeat the end of the prefix."""
        for length in range(min(len(reply), len(self.prefix)), 0, -1):
            if self.prefix[-length] != reply[0]:  # This spares most lengths the copy below.
                continue
            overlap = reply[:length]
            if self.prefix.endswith(overlap) and _repeats_prefix(self.prefix[:-length], overlap, reply[length:]):
                return length
        return 0

    def _start_of_suffix(self, reply: str, whole: bool) -> int:
        """Where the reply begins to repeat the suffix. Until it is `whole`, where it may be beginning to."""
        suffix = self.suffix.strip()
        if not suffix:
            return len(reply)
        lead = self.suffix[: self.suffix.index(suffix)]
        for match in re.finditer(re.escape(suffix[0]), reply):
            before = reply[: match.start()]
            rest = reply[match.start() :].rstrip()
            runs_on = len(suffix) >= _SURE_OVERLAP and rest.startswith(suffix)
            if not runs_on and not suffix.startswith(rest):
                continue
            if not whole:
                return len(before.rstrip())
            if runs_on or _repeats_suffix(before, rest, lead, suffix):
                return len(before.removesuffix(lead))
        return len(reply)


def _line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n")


def _inside(fence: re.Match[str]) -> tuple[str, bool]:
    """The text that an opening fence holds, and whether the closing fence has come."""
    text = fence.string[fence.end() :]
    if backticks := fence["backticks"]:  # They close it at the start or the end of a line.
        closing = re.search(rf"(?:\n|\A){backticks}|{backticks}(?=\s*\Z|\n)", text)
    else:
        closing = re.search("</FILE>", text)
    if not closing:
        return text, False
    return text[: closing.start()], True


def _repeats_prefix(before: str, overlap: str, after: str) -> bool:
    """Whether an overlap is more than chance. `before` precedes it in the prefix; `after` follows it in the reply."""
    if len(overlap.strip()) >= _SURE_OVERLAP:
        return True
    _, _, line_before = before.rpartition("\n")
    if not line_before and not overlap.strip(" \t"):
        return True  # It is the indentation of the gap's line.
    if "\n" in overlap and after.startswith((" ", "\t")):
        return False  # The reply indents further, so it opens a nested block like the one before.
    return not line_before.strip() and len(overlap.strip()) > 1


def _repeats_suffix(before: str, overlap: str, lead: str, suffix: str) -> bool:
    """Whether an overlap is more than chance. `before` precedes it in the reply; `lead` is the suffix's whitespace."""
    if len(overlap) < _SURE_OVERLAP:
        if "\n" in lead and not before.endswith(lead[lead.rindex("\n") :]):
            return False  # At another indentation it closes something else.
        rest_of_line, _, _ = suffix[len(overlap) :].partition("\n")
        if rest_of_line.strip():
            return False  # It is only a part of the suffix's line.
        if before[-1:].isalnum() and overlap[0].isalnum():
            return False  # It is the end of a longer word.
    if re.search(r"\w", overlap):
        return True
    # Brackets that the middle itself has opened are its own to close.
    opened = sum(map(before.count, "([{"))
    closed = sum(map(before.count, ")]}"))
    return opened <= closed


class MiddleParser(Parser):
    def __init__(self, vocabulary: Vocabulary, gap: Gap) -> None:
        super().__init__(vocabulary, tools=(), thinking=False)
        self._gap = gap
        self._reply = ""
        self._sent = 0

    def feed(self, token: int) -> Iterator[Fragment]:
        return self._trim(super().feed(token), whole=False)

    def finish(self, stop_token: int | None) -> Iterator[Fragment]:
        return self._trim(super().finish(stop_token), whole=True)

    def _trim(self, fragments: Iterator[Fragment], whole: bool) -> Iterator[Fragment]:
        added = "".join(fragment.text for fragment in fragments if isinstance(fragment, Text))
        self._reply += added
        # Looking again costs time in proportion to the reply, so it is done once a line.
        if not whole and "\n" not in added:
            return
        new = self._gap.middle(self._reply, whole)[self._sent :]
        if new:
            self._sent += len(new)
            yield Text(new)
