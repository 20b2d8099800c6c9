"""The hosted web search: the model calls it as a function, the ingress answers, and the reply goes on."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace

from serve_app.conversation import Conversation, Message, Options, Part, Text, Thought, Tool, ToolCall, ToolResult
from serve_app.errors import ContextOverflow
from serve_app.events import Called, Closed, Event, Finished, GenerationStats, Searched, Searching, Started
from serve_app.generation.searxng import Searxng

SEARCH_TOOL = Tool(
    "web_search",
    "Search the web. In your answer, cite each source that you use as a markdown link to its url.",
    {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
)
_FAILURES = {
    "unavailable": "The search failed. Answer without it, and say so.",
    "max_uses_exceeded": "No more searches are allowed. Answer with what you have.",
    "invalid_tool_input": "The search needs a query.",
}
RunTurn = Callable[[Conversation, Options], Awaitable[AsyncGenerator[Event, None]]]


def search_call(query: str, call_id: str | None) -> ToolCall:
    return ToolCall(SEARCH_TOOL.name, {"query": query}, call_id)


def search_result(searched: Searched, call_id: str | None) -> ToolResult:
    if searched.error:
        return ToolResult(_FAILURES.get(searched.error, _FAILURES["unavailable"]), call_id, is_error=True)
    return ToolResult({"results": [vars(source) for source in searched.sources]}, call_id)


class SearchLoop:
    def __init__(self, run_turn: RunTurn, engine: Searxng, max_rounds: int, stats: GenerationStats) -> None:
        self._run_turn = run_turn
        self._engine = engine
        self._max_rounds = max_rounds
        self._stats = stats

    async def events(self, conversation: Conversation, options: Options) -> AsyncGenerator[Event, None]:
        limit = options.max_tokens
        # One round more than may search tells the model so, and one more lets it answer.
        for round_ in range(self._max_rounds + 2):
            parts: list[Part] = []
            try:
                turn = await self._run_turn(conversation, options)
            except ContextOverflow:
                if round_ == 0:
                    raise
                yield Finished("context", self._stats)
                return
            async with aclosing(turn):
                async for event in turn:
                    if isinstance(event, Finished):
                        finished = event
                    elif isinstance(event, Called) and event.call.name == SEARCH_TOOL.name:
                        query = event.call.arguments.get("query")
                        query = query if isinstance(query, str) else ""
                        yield Searching(query)
                        searched = await self._search(query, options, allowed=round_ < self._max_rounds)
                        yield searched
                        parts += [event.call, search_result(searched, event.call.id)]
                    elif round_ == 0 or not isinstance(event, Started):
                        parts += _as_history(event)
                        yield event
            results = sum(isinstance(part, ToolResult) for part in parts)
            if finished.cut or not results or sum(isinstance(part, ToolCall) for part in parts) > results:
                yield finished  # The model has answered, or the client has calls of its own to run.
                return
            if limit is not None and self._stats.completion_tokens >= limit:
                yield Finished("length", self._stats)
                return
            options = replace(options, max_tokens=limit and limit - self._stats.completion_tokens)
            conversation = _after(conversation, parts)
        yield Finished("paused", self._stats)

    async def _search(self, query: str, options: Options, allowed: bool) -> Searched:
        wishes = options.web_search
        assert wishes
        if not allowed or (wishes.max_uses is not None and self._stats.searches >= wishes.max_uses):
            return Searched(query, [], "max_uses_exceeded")
        if not query.strip():
            return Searched(query, [], "invalid_tool_input")
        self._stats.searches += 1
        return await self._engine.search(query, wishes)


def _as_history(event: Event) -> list[Part]:
    if isinstance(event, Closed):
        return [Thought(event.text) if event.kind == "thought" else Text(event.text)]
    return [event.call] if isinstance(event, Called) else []


def _after(conversation: Conversation, parts: list[Part]) -> Conversation:
    choice = conversation.tool_choice
    if choice.mode == "required":  # It has been met.
        choice = replace(choice, mode="auto", names=None if choice.is_named else choice.names)
    messages = [*conversation.messages, Message("assistant", parts)]
    return replace(conversation, messages=messages, tool_choice=choice, continue_final_message=False)
