"""A Responses request's tools as the model sees them, and the way back from a call to the client's names."""

from collections.abc import Sequence
from dataclasses import dataclass

from serve_app.api.http.entry_counts import MAX_PARTS
from serve_app.api.responses.schema import Chosen, InputTokensRequest, ResponsesTool, ToolEntry, ToolUpdate
from serve_app.conversation import Tool, ToolChoice, WebSearch, Withdrawal
from serve_app.errors import InvalidRequest
from serve_app.generation.plan import MAX_TOOLS
from serve_app.generation.search import SEARCH_TOOL


@dataclass(frozen=True)
class Origin:
    """How the client declared a tool, and so how a call to it must be written."""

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
        self._can_search = can_search
        self._max_searches = max_searches
        self._known: dict[str, Tool] = {}
        self._active: dict[str, Tool] = {}
        self._namespaces: dict[str, dict[str, Tool]] = {}
        self._tools_referred_to = 0

    def define(self, given: Sequence[ResponsesTool]) -> list[Tool]:
        tools = self._read(given)
        self._active |= {tool.name: tool for tool in tools}
        return tools

    def update(self, update: ToolUpdate) -> list[Tool | Withdrawal]:
        """Returns only what changes, since a client may repeat all of its tools to add one."""
        wanted = {}
        for entry in update.add + (update.replace or []):
            for tool in self._entry(entry):
                wanted[tool.name] = tool
        if update.replace is None:
            unwanted = [tool.name for reference in update.remove for tool in self._find(reference)]
        else:
            unwanted = [name for name in self._active if name not in wanted]
        withdrawals = []
        for name in unwanted:
            if name in self._active:
                del self._active[name]
                withdrawals.append(Withdrawal(name))
        added = [tool for name, tool in wanted.items() if self._active.get(name) != tool]
        self._active |= wanted
        return [*withdrawals, *added]

    def _entry(self, entry: ToolEntry) -> list[Tool]:
        if entry.definition:
            return self._read([entry.definition])
        if entry.reference:
            return self._find(entry.reference)
        return []

    def _find(self, reference: Chosen) -> list[Tool]:
        if reference.type == "namespace":
            return self._in_namespace(reference.name or "")
        if reference.type in ("function", "custom"):
            tool = self._known.get(qualified(reference.name or "", reference.namespace))
            return [tool] if tool else []
        if reference.type.startswith("web_search") and self.web_search:
            return [SEARCH_TOOL]
        return []

    def _in_namespace(self, name: str) -> list[Tool]:
        """A short reference stands for many tools, so the body's limits do not bound this work."""
        tools = list(self._namespaces.get(name, {}).values())
        self._tools_referred_to += len(tools)
        if self._tools_referred_to > MAX_PARTS:
            raise InvalidRequest(f"input: the updates may refer to at most {MAX_PARTS:,} tools in all.", "input")
        return tools

    def _read(self, given: Sequence[ResponsesTool], namespace: ResponsesTool | None = None) -> list[Tool]:
        tools = []
        for each in given:
            if each.type in ("function", "custom", "namespace") and each.name is None:
                raise InvalidRequest(f"tools: a {each.type} tool needs a name at its top level.", "tools")
            if each.type == "namespace":
                tools += self._read(each.tools, each)
            elif each.type in ("function", "custom"):
                tools.append(self._own(each, namespace))
            elif each.type.startswith("web_search") and self._can_search:
                filters = each.filters
                self.web_search = WebSearch(self._max_searches, filters.allowed_domains, filters.blocked_domains)
                tools.append(SEARCH_TOOL)
            else:
                self.omitted.append(each.type)
        if self.web_search and SEARCH_TOOL.name in self.origins:
            message = f"tools: a function cannot be named {SEARCH_TOOL.name} beside the hosted one."
            raise InvalidRequest(message, "tools")
        return tools

    def choice(self, request: InputTokensRequest) -> ToolChoice:
        choice = request.tool_choice
        parallel = request.parallel_tool_calls
        if isinstance(choice, str):
            return ToolChoice(choice, parallel=parallel)
        if choice.type != "allowed_tools":
            return ToolChoice.named(self._name(choice))
        omitted = set(self.omitted)
        names = [self._name(each) for each in choice.tools if each.type not in omitted]
        return ToolChoice(choice.mode, names, parallel)

    def _own(self, given: ResponsesTool, namespace: ResponsesTool | None) -> Tool:
        namespace_name = namespace.name if namespace else None
        origin = Origin(given.name or "", namespace_name, custom=given.type == "custom")
        name = qualified(origin.name, origin.namespace)
        self.origins[name] = origin
        # The limit is checked this early because each name in tool_choice is looked for among all the tools.
        if len(self.origins) > MAX_TOOLS:
            raise InvalidRequest(f"A request may have at most {MAX_TOOLS:,} tools.", "tools")
        # The namespace's own description is told once, with its first tool.
        introduction = ""
        if namespace and given is namespace.tools[0]:
            introduction = namespace.description
        description = f"{introduction}\n{given.description}".strip()
        if origin.custom:
            tool = Tool.free_text(name, description, given.format.grammar)
        else:
            tool = Tool(name, description, given.parameters, given.strict)
        self._known[name] = tool
        if origin.namespace:
            self._namespaces.setdefault(origin.namespace, {})[name] = tool
        return tool

    def _name(self, chosen: Chosen) -> str:
        if chosen.type.startswith("web_search") and self.web_search:
            return SEARCH_TOOL.name
        if chosen.type not in ("function", "custom"):
            raise InvalidRequest(f"tool_choice: this server does not run {chosen.type[:60]!r} tools.", "tool_choice")
        name = qualified(chosen.name or "", chosen.namespace)
        if name in self.origins:
            return name
        # A client may leave out the namespace, if only one namespace has a tool of that name.
        namespaced = [known for known, origin in self.origins.items() if origin.name == name]
        if len(namespaced) == 1:
            return namespaced[0]
        return name
