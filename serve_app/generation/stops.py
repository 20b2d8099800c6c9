"""Find stop strings in text that comes in pieces."""

from collections.abc import Sequence


class StopFinder:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._beginnings = {stop[:end] for stop in self._stops for end in range(1, len(stop))}
        self.held = ""  # may be the beginning of a stop string
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        text = self.held + text
        if ends := [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            _, start, self.found = min(ends)
            self.held = ""
            return text[:start]
        start = next((start for start in range(len(text)) if text[start:] in self._beginnings), len(text))
        self.held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held = self.held
        self.held = ""
        return held
