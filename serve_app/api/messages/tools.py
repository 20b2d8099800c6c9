"""Sort a Messages request's tools: declared now, declared when referred to, run by the server, or left out."""

from serve_app.api.messages.schema import CountRequest, MessagesTool
from serve_app.api.shared.translation import with_examples
from serve_app.conversation import Tool, ToolChoice, WebSearch
from serve_app.errors import InvalidRequest
from serve_app.generation.search import SEARCH_TOOL


class Toolbox:
    def __init__(self, request: CountRequest, can_search: bool) -> None:
        self.omitted: list[str] = []
        self.web_search: WebSearch | None = None
        self.declared: list[Tool] = []
        self._can_search = can_search
        self._choice = request.tool_choice
        self._known: dict[str, Tool] = {}
        can_defer = _can_find_deferred(request.tools)
        for given in request.tools:
            tool = self.define(given)
            if tool is None:
                continue
            is_chosen = tool.name == self._choice.name
            is_deferred = can_defer and given.defer_loading and not is_chosen
            if not is_deferred:
                self.declared.append(tool)
        self._declared_names = {tool.name for tool in self.declared}

    def define(self, given: MessagesTool) -> Tool | None:
        """None for a tool that only Anthropic can run or describe."""
        if given.type == "custom":
            if given.name is None:
                raise InvalidRequest("tools: a tool needs a name.", "tools")
            description = with_examples(given.description, given.input_examples)
            tool = Tool(given.name, description, given.input_schema, given.strict)
        elif given.type.startswith("web_search_") and self._can_search:
            tool = SEARCH_TOOL
            self.web_search = WebSearch(given.max_uses, given.allowed_domains, given.blocked_domains)
        else:
            self.omitted.append(given.type)
            return None
        replaces_another = tool.name in self._known and self._known[tool.name] is not tool
        if replaces_another and tool.name == SEARCH_TOOL.name and self.web_search:
            raise InvalidRequest(f"tools: only one tool may be named {tool.name}.", "tools")
        self._known[tool.name] = tool
        return tool

    def find(self, name: str) -> list[Tool]:
        return [self._known[name]] if name in self._known else []

    def find_deferred(self, name: str) -> list[Tool]:
        if name in self._declared_names:
            return []
        return self.find(name)

    @property
    def choice(self) -> ToolChoice:
        choice = self._choice
        parallel = not choice.disable_parallel_tool_use
        if choice.type == "any":
            return ToolChoice("required", parallel=parallel)
        if choice.type != "tool":
            return ToolChoice(choice.type, parallel=parallel)
        if choice.name == SEARCH_TOOL.name and not self.find(choice.name) and self.omitted:
            raise InvalidRequest("tool_choice: web search is off, since this server has no search_url.", "tool_choice")
        return ToolChoice.named(choice.name or "")


def _can_find_deferred(tools: list[MessagesTool]) -> bool:
    """Only a result of the client's own tools can refer to a deferred tool, since we run no hosted tool search."""
    has_own_tool = any(tool.type == "custom" and not tool.defer_loading for tool in tools)
    relies_on_hosted_search = any(tool.type.startswith("tool_search") for tool in tools)
    return has_own_tool and not relies_on_hosted_search
