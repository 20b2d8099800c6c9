"""A Responses request's tools as the model sees them, and the way back from a call to the client's names."""

from collections.abc import Sequence
from dataclasses import dataclass

from serve_app.api.responses.schema import Chosen, InputTokensRequest, ResponsesTool
from serve_app.conversation import Tool, ToolChoice, WebSearch
from serve_app.errors import InvalidRequest
from serve_app.generation.search import SEARCH_TOOL


@dataclass(frozen=True)
class Origin:
    name: str
    namespace: str | None
    custom: bool


def qualified(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


class Toolbox:
    def __init__(self, can_search: bool, max_searches: int | None = None) -> None:
        self.origins: dict[str, Origin] = {}
        self.omitted: list[str] = []
        self.web_search: WebSearch | None = None
        self._can_search, self._max_searches = can_search, max_searches

    def define(self, given: Sequence[ResponsesTool], namespace: ResponsesTool | None = None) -> list[Tool]:
        tools = []
        for each in given:
            if each.type in ("function", "custom", "namespace") and each.name is None:
                raise InvalidRequest(f"tools: a {each.type} tool needs a name at its top level.", "tools")
            if each.type == "namespace":
                tools += self.define(each.tools, each)
            elif each.type in ("function", "custom"):
                tools.append(self._own(each, namespace))
            elif each.type.startswith("web_search") and self._can_search:
                self.web_search = WebSearch(
                    self._max_searches, each.filters.allowed_domains, each.filters.blocked_domains
                )
                tools.append(SEARCH_TOOL)
            else:
                self.omitted.append(each.type)
        if self.web_search and SEARCH_TOOL.name in self.origins:
            raise InvalidRequest(
                f"tools: a function cannot be named {SEARCH_TOOL.name} beside the hosted one.", "tools"
            )
        return tools

    def choice(self, request: InputTokensRequest) -> ToolChoice:
        choice, parallel = request.tool_choice, request.parallel_tool_calls
        if isinstance(choice, str):
            return ToolChoice(choice, parallel=parallel)
        if choice.type != "allowed_tools":
            return ToolChoice.named(self._name(choice))
        return ToolChoice(
            choice.mode, [self._name(each) for each in choice.tools if each.type not in self.omitted], parallel
        )

    def _own(self, given: ResponsesTool, namespace: ResponsesTool | None) -> Tool:
        origin = Origin(given.name or "", namespace.name if namespace else None, given.type == "custom")
        name = qualified(origin.name, origin.namespace)
        self.origins[name] = origin
        # The namespace's own description is told once, with its first tool.
        introduction = namespace.description if namespace and given is namespace.tools[0] else ""
        description = f"{introduction}\n{given.description}".strip()
        if origin.custom:
            return Tool.free_text(name, description, given.format.grammar)
        return Tool(name, description, given.parameters, given.strict)

    def _name(self, chosen: Chosen) -> str:
        if chosen.type.startswith("web_search") and self.web_search:
            return SEARCH_TOOL.name
        if chosen.type not in ("function", "custom"):
            raise InvalidRequest(f"tool_choice: this server does not run {chosen.type[:60]!r} tools.", "tool_choice")
        name = qualified(chosen.name or "", chosen.namespace)
        namespaced = [known for known, origin in self.origins.items() if origin.name == name]
        return namespaced[0] if name not in self.origins and len(namespaced) == 1 else name
