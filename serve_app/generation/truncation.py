"""Drop a conversation's oldest messages until its prompt fits, in time that grows linearly with its length."""

from collections.abc import Callable
from dataclasses import replace

from serve_app.conversation import Conversation, Message
from serve_app.errors import ContextOverflow
from serve_app.gemma.prompt.render import Prompt

_EMPTY_TURN = [Message("user", [])]


class Truncation:
    """System messages are always kept, and so is all from the last user or assistant message on."""

    def __init__(self, conversation: Conversation, render: Callable[[Conversation], Prompt]) -> None:
        """`render` may raise ContextOverflow."""
        self._conversation = conversation
        self._render = render
        self._messages = conversation.messages
        self._starts = [at for at, each in enumerate(self._messages) if each.role in ("user", "assistant")] or [0]
        self._last_user = max((at for at, each in enumerate(self._messages) if each.role == "user"), default=0)

    def fitting(self, room: int) -> Prompt:
        """It is longer than `room` only if nothing more can be dropped."""
        if (whole := self._try(self._conversation)) and len(whole.tokens) <= room:
            return whole
        least = self._render(self._from(self._starts[-1]))
        spare = room - len(least.tokens)
        while (start := self._earliest_start(spare)) != self._starts[-1]:
            prompt = self._try(self._from(start))
            if prompt and len(prompt.tokens) <= room:
                return prompt
            # Stretches add up only nearly, since neighbours may share a turn.
            if prompt:
                spare -= len(prompt.tokens) - room
            else:  # It was too long even to count, so an eighth is taken off.
                spare -= spare // 8 + 1
        return least

    def _earliest_start(self, spare: int) -> int:
        """A bisection that sizes only the stretch that it might add, so that each round is half as long."""
        low = 0
        high = len(self._starts) - 1
        while low < high:
            middle = (low + high) // 2
            size = self._size(self._starts[middle], self._starts[high])
            if size is not None and size <= spare:
                high = middle
                spare = spare - size
            else:
                low = middle + 1
        return self._starts[high]

    def _size(self, start: int, end: int) -> int | None:
        """What those messages add. A user's turn after them makes the model's thoughts go, as in the whole."""
        stretch = [each for each in self._messages[start:end] if each.role != "system"]
        after = _EMPTY_TURN if end <= self._last_user else []
        bare = Conversation(
            after, thinking=self._conversation.thinking, preserves_thoughts=self._conversation.preserves_thoughts
        )
        prompt = self._try(replace(bare, messages=stretch + after))
        return None if prompt is None else len(prompt.tokens) - len(self._render(bare).tokens)

    def _from(self, start: int) -> Conversation:
        kept = [each for at, each in enumerate(self._messages) if at >= start or each.role == "system"]
        return replace(self._conversation, messages=kept)

    def _try(self, conversation: Conversation) -> Prompt | None:
        try:
            return self._render(conversation)
        except ContextOverflow:
            return None
