"""Where a value stands in a call. That tells where a string whose quotes are damaged is likely to end."""

from dataclasses import dataclass

from serve_app.gemma.parsing.argument_types import NO_MATCH, Expected

LIKE_A_KEY = r"[,\s][\w$@.-]+\s*:(?!/)|,\s*\w+\s*="  # as in `, limit:` or `, limit=`, but not the start of a URL
SWALLOWED_KEY_COST = 2  # for a string that seems to have run on into the next member


@dataclass(frozen=True, slots=True)
class Place:
    expected: Expected
    owner: Expected | None  # the object that holds the value; None in a list
    closer: str  # the bracket that ends that object or list

    def sibling(self, before: str) -> str:
        """A pattern for a declared key of the same object, between the pattern `before` and its colon."""
        if self.owner is None or not self.owner.keys:
            return NO_MATCH
        return rf"{before}{self.owner.key_pattern}\s*[:=]"
