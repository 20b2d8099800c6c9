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
_OPENING_FENCE = re.compile(rf"{_INTRODUCTION}(?:(`{{3,}})(?:[\w+#.-]*[ \t]*\n|(?=[^\n`]+\1))|<FILE>\n)")
_BEFORE_A_FENCE = re.compile(rf"{_INTRODUCTION}(`{{0,2}}|`{{3,}}[^\n]*)")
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
        """Without a fence or a repeat of either side. Until the reply is `whole`, only as much as is certain."""
        return self._with_own_line_ends(self._with_line_feeds._trimmed(_line_feeds(reply), whole))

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
            closing = rf"(?:\n|\A){fence[1]}|{fence[1]}(?=\s*\Z|\n)" if fence[1] else "</FILE>"
            reply, *after = re.split(closing, reply[fence.end() :], maxsplit=1)
            whole = whole or bool(after)
        elif not whole and _BEFORE_A_FENCE.fullmatch(reply):
            return ""
        if not whole:
            reply = reply.rstrip("` \t\r\n")  # It may be the closing fence, or lead to the suffix.
            if reply in self.prefix:
                return ""
        reply = reply[self._repeated_prefix(reply) :]
        return reply[: self._start_of_suffix(reply, whole)]

    def _repeated_prefix(self, reply: str) -> int:
        for length in range(min(len(reply), len(self.prefix)), 0, -1):
            if self.prefix[-length] == reply[0] and self.prefix.endswith(overlap := reply[:length]):
                line_before = self.prefix[:-length].rpartition("\n")[2]
                is_indentation = not line_before and not overlap.strip(" \t")
                is_line = not line_before.strip() and len(overlap.strip()) > 1
                is_line &= "\n" not in overlap or reply[length : length + 1] not in (" ", "\t")  # or a nested twin
                if is_indentation or is_line or len(overlap.strip()) >= _SURE_OVERLAP:
                    return length
        return 0

    def _start_of_suffix(self, reply: str, whole: bool) -> int:
        suffix = self.suffix.strip()
        lead = self.suffix[: self.suffix.index(suffix)]
        for match in re.finditer(re.escape(suffix[0]), reply) if suffix else ():
            before = reply[: match.start()]
            rest = reply[match.start() :].rstrip()
            runs_on = len(suffix) >= _SURE_OVERLAP and rest.startswith(suffix)
            if runs_on or (suffix.startswith(rest) and (not whole or _is_repeat(before, rest, lead, suffix))):
                return len(before.removesuffix(lead) if whole else before.rstrip())
        return len(reply)


def _line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n")


def _is_repeat(before: str, overlap: str, lead: str, suffix: str) -> bool:
    """`lead` is the whitespace before the suffix."""
    if "\n" in lead and len(overlap) < _SURE_OVERLAP and not before.endswith(lead[lead.rindex("\n") :]):
        return False  # At another indentation it closes something else.
    if len(overlap) < _SURE_OVERLAP and suffix[len(overlap) :].partition("\n")[0].strip():
        return False
    if before[-1:].isalnum() and overlap[0].isalnum() and len(overlap) < _SURE_OVERLAP:
        return False  # the end of a longer word
    # Brackets that the middle itself has opened are its own to close.
    return bool(re.search(r"\w", overlap)) or sum(map(before.count, "([{")) <= sum(map(before.count, ")]}"))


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
        if (whole or "\n" in added) and (new := self._gap.middle(self._reply, whole)[self._sent :]):
            self._sent += len(new)
            yield Text(new)
