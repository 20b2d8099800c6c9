"""Turn a reply's Markdown into HTML for the playground. The model can bring no tag of its own, and load nothing."""

import re
from collections.abc import Sequence

from fastapi import APIRouter, Request
from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from pydantic import BaseModel, Field

from serve_app.api.http.body import read_body
from serve_app.conversation import JsonObject
from serve_app.errors import InvalidRequest
from serve_app.utils import thread_pool

router = APIRouter(include_in_schema=False)

MAX_CHARACTERS = 100_000
_MAX_BLOCK_TOKENS = 50_000
_WEB_ADDRESS = re.compile(r"https?://", re.IGNORECASE)
# CommonMark would eat characters out of these.
_LATEX = r"\\[\\\[\](){},;]"
_WINDOWS_PATH = r"(?<=[A-Za-z]):\\[^\s*`]*"
_ESCAPED_DOT = r"(?<!\d)\\\."  # as in a regex. After a digit it keeps a line from being a list's item.
_PYTHON_NAME = "__+"
_NOT_MARKUP = re.compile("|".join([_LATEX, _WINDOWS_PATH, _ESCAPED_DOT, _PYTHON_NAME]))
_STARS_BETWEEN_DIGITS = re.compile(r"(?<=\d)\*+(?=\d)")
_RECENT_DELIMITERS = 64  # Looking further back for an opener would take quadratic time.
_STARS_INSIDE_A_WORD = re.compile(r"(?<=[A-Za-z0-9)\]])\*+(?=[A-Za-z0-9(])")


class MarkdownRequest(BaseModel):
    text: str = Field(max_length=MAX_CHARACTERS)


# The path is outside /playground/, where no key is asked for.
@router.post("/render_markdown")
async def render_markdown(request: Request) -> JsonObject:
    body = await read_body(request, MarkdownRequest)
    return {"html": await thread_pool.run(_MARKDOWN.render, body.text)}


class _Markdown(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
        # Both hide what the model wrote, and references can repeat a long address thousands of times.
        self.disable(["entity", "reference"])
        self.block.ruler.before("table", "limit_blocks", _limit_blocks)
        self.inline.ruler.before("escape", "keep_as_written", _keep_as_written)
        self.core.ruler.push("fit_the_page", _fit_the_page)
        self.render("a")  # The library builds its lists of rules at first use, which is not safe in threads.

    def validateLink(self, url: str) -> bool:
        return bool(_WEB_ADDRESS.match(url))


class _Renderer(RendererHTML):
    def link_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        env["in_link"] = True
        return self.renderToken(tokens, idx, options, env)

    def link_close(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        env["in_link"] = False
        return self.renderToken(tokens, idx, options, env)

    def image(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """An image becomes a link, since loading it would tell its host what the model put in the address."""
        address = str(tokens[idx].attrs["src"])
        label = tokens[idx].content or address
        if env.get("in_link"):
            return escapeHtml(label)
        return f'<a href="{escapeHtml(address)}">{escapeHtml(label)}</a>'


def _limit_blocks(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Short rows are filled up with empty cells, so a short text can spell millions of them."""
    if len(state.tokens) > _MAX_BLOCK_TOKENS:
        raise InvalidRequest("The text has too many blocks or table cells.", "text")
    return False


def _keep_as_written(state: StateInline, silent: bool) -> bool:
    match = _NOT_MARKUP.match(state.src, state.pos, state.posMax) or _operator(state)
    if not match:
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def _operator(state: StateInline) -> re.Match[str] | None:
    """Stars inside a word are arithmetic, as in `2**3`, unless they close an emphasis, as in `**GPU**s`."""
    if stars := _STARS_BETWEEN_DIGITS.match(state.src, state.pos, state.posMax):
        return stars
    stars = _STARS_INSIDE_A_WORD.match(state.src, state.pos, state.posMax)
    if stars and len(stars[0]) == _innermost_opener(state):
        return None
    return stars


def _innermost_opener(state: StateInline) -> int:
    """How many stars opened the emphasis that is still open, or else 0."""
    lengths: list[int] = []
    for delimiter in state.delimiters[-_RECENT_DELIMITERS:]:
        if delimiter.marker != ord("*"):
            continue
        if delimiter.close and lengths:
            lengths.pop()
        elif delimiter.open:
            lengths.append(delimiter.length)
    return lengths[-1] if lengths else 0


def _fit_the_page(state: StateCore) -> None:
    for token in state.tokens:
        if token.type in ("heading_open", "heading_close"):  # The page's title is its only h1.
            level = int(token.tag.removeprefix("h"))
            token.tag = f"h{min(level + 1, 6)}"
        if style := token.attrs.pop("style", None):  # The page's security policy forbids inline styles.
            token.attrs["class"] = str(style).removeprefix("text-align:")


_MARKDOWN = _Markdown()
