"""Values without quotes: numbers, words such as `true`, and text whose quotes the model left out."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from serve_app.gemma.parsing.place import LIKE_A_KEY, SWALLOWED_KEY_COST, Place
from serve_app.gemma.parsing.readings import MEND, QUOTE, STRAY, Reading

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,999})(?P<fraction>\.[0-9]+)?(?P<exponent>[eE][+-]?[0-9]+)?")
# Such as +1, .5, 007 and 1_000.
_OTHER_NUMBER = re.compile(
    r"[+-]?(?:(?:[0-9]{1,100}|[1-9](?:_?[0-9]){0,99})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?"
)
_WITH_A_BASE = re.compile(r"[+-]?0(?:x[0-9a-f]{1,64}|o[0-7]{1,64}|b[01]{1,64})", re.I)
_MAYBE_OCTAL = re.compile(r"[+-]?0+[1-7][0-7]+")  # 07 and 089 have one value, but 0755 has two.
# A number or a constant in some language, which the model may not have meant as text.
_LIKE_A_LITERAL = re.compile(
    r"[+-]?(?:\.?[0-9][0-9_.]*(?:e[+-]?[0-9]+)?|0x[0-9a-f]+|0[ob][0-7]+|nan|inf(?:inity)?)|nil|true|false|null|none",
    re.I,
)
_DELIMITER = re.compile(rf"""[,\n\s()\[\]{{}}"`{QUOTE}{STRAY}]|\Z""")
_NEVER_IN_BARE_TEXT = {'"', "`", QUOTE, STRAY}
_OPENERS = {"{", "[", "("}
_CLOSERS = {"}", "]", ")", ""}  # The end of the text closes everything.
_AT_AN_INNER_WORD = "(?<![A-Za-z_])(?<=.)"  # at the start of any word but the text's first
_KEY_LOOKAHEAD = 200  # characters
ONLY_TEXT = {"string", "null"}  # Where a schema allows no other types, even digits are text.


@dataclass(frozen=True)
class Bare:
    """A value without quotes. The schema decides later whether it is a literal or text."""

    text: str

    @property
    def plain(self) -> Any:
        """The number, boolean or null that it spells. If there is none, this is `text` itself."""
        number = _JSON_NUMBER.fullmatch(self.text)
        if not number:
            return _WORDS.get(self.text, self.text)
        if not (number["fraction"] or number["exponent"]):
            return int(self.text)
        value = float(self.text)
        return value if math.isfinite(value) else self.text

    @property
    def number(self) -> Decimal | None:
        """The number that it spells in JSON, Python or JavaScript, if there is just one."""
        if _WITH_A_BASE.fullmatch(self.text):
            return Decimal(int(self.text, 0))
        if _OTHER_NUMBER.fullmatch(self.text) and not _MAYBE_OCTAL.fullmatch(self.text):
            return Decimal(self.text)
        return None


def unquoted_readings(text: str, at: int, place: Place) -> Iterator[Reading]:
    """Text up to each place where it may end, shortest first. A longer reading never costs less."""
    next_key = re.compile(place.sibling(r"\s+"))
    nesting = 0  # of the brackets that the text itself has opened
    for found in _DELIMITER.finditer(text, at):
        mark = found[0]
        end = found.start()
        if mark in _NEVER_IN_BARE_TEXT:
            return
        is_closer = mark in _CLOSERS
        if not nesting:
            must_end = is_closer or mark == "\n" or (mark == "," and place.owner is None)
            if must_end or mark == "," or next_key.match(text, end, end + _KEY_LOOKAHEAD):
                written = text[at:end].rstrip()
                if written:
                    yield _text_reading(written, at, place, at_wrong_closer=is_closer and mark != place.closer)
            if must_end:
                return
        if mark in _OPENERS:
            nesting += 1
        elif is_closer:
            nesting -= 1


def _text_reading(written: str, at: int, place: Place, at_wrong_closer: bool) -> Reading:
    end = at + len(written)
    if re.search(place.sibling(_AT_AN_INNER_WORD), written) or re.search(LIKE_A_KEY, written):
        return Reading(Bare(written), end, MEND + SWALLOWED_KEY_COST, doubtful=True)
    is_text = place.expected.types <= ONLY_TEXT or not _LIKE_A_LITERAL.fullmatch(written)
    return Reading(Bare(written), end, MEND, doubtful=at_wrong_closer or not is_text or written == "undefined")
