"""A terminal client that shows the canvas as it is denoised, or the drafts that causal decoding keeps."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator

import httpx
from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.text import Text

from serve_app.conversation import JsonObject
from serve_app.jobs import Decoding

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # The model must not drive the terminal.
_LIVE_TAIL = 600  # characters of finished text that stay above the canvas
_LIVE_PASSES = 60
_SHOWN_DROPPED = 6


class ServerError(Exception):
    pass


class Chat:
    def __init__(
        self,
        url: str,
        api_key: str | None,
        think: bool,
        system: str | None,
        console: Console,
        decoding: Decoding | None = None,
    ) -> None:
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        timeout = httpx.Timeout(120, connect=5)
        self._client = httpx.Client(base_url=url.rstrip("/").removesuffix("/v1"), headers=headers, timeout=timeout)
        self._think = think
        self._console = console
        self._decoding = decoding
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = list(self._opening)

    def run(self) -> int:
        """The exit status: whether the last request worked."""
        console = self._console
        status = 0
        if console.is_terminal:
            switches = "/think switches thinking, /causal and /diffusion the decoding"
            console.print(f"{switches}. /clear starts afresh, Ctrl-D leaves.", style="dim")
        while True:
            try:
                line = console.input("[bold]> [/]").strip()
            except (EOFError, KeyboardInterrupt):
                console.print()
                return status
            if line == "/clear":
                self._messages = list(self._opening)
            elif line == "/think":
                self._think = not self._think
                console.print(f"Thinking is {'on' if self._think else 'off'}.", style="dim")
            elif line in ("/causal", "/diffusion"):
                self._decoding = "causal" if line == "/causal" else "diffusion"
                console.print(f"Decoding is {self._decoding}.", style="dim")
            elif line:
                status = self._ask(line)

    def _ask(self, question: str) -> int:
        messages = [*self._messages, {"role": "user", "content": question}]
        thought = ""
        answer = ""
        timings = None
        problem = None
        passes: deque[JsonObject] = deque(maxlen=_LIVE_PASSES)
        try:
            with Live(console=self._console, transient=True, auto_refresh=False) as live:
                for chunk in self._chunks(messages):
                    delta = chunk["choices"][0]["delta"]
                    thought += delta.get("reasoning", "")
                    answer += delta.get("content", "")
                    timings = chunk.get("timings")
                    passes += chunk.get("passes", [])
                    canvas = [draw_canvas(chunk["draft"])] if "draft" in chunk else []
                    canvas += [draw_passes(passes)] if passes else []
                    live.update(Group(_plain((answer or thought)[-_LIVE_TAIL:]), *canvas), refresh=True)
        except KeyboardInterrupt:
            pass  # It stops this reply, not the chat.
        except httpx.HTTPError as error:
            problem = f"No answer from {self._client.base_url}: {error}. Is `easel serve` running?"
        except ServerError as error:
            problem = str(error)
        if any(each["draft"] for each in passes):
            self._console.print(draw_passes(passes))
        for text, style in ((thought.strip(), "dim italic"), (answer, ""), (problem, "red"), (_speed(timings), "dim")):
            if text:
                self._console.print(_plain(text, style), soft_wrap=True)
        if answer:
            self._messages = [*messages, {"role": "assistant", "content": answer}]
        return int(problem is not None)

    def _chunks(self, messages: list[dict[str, str]]) -> Iterator[JsonObject]:
        options = {"include_drafts": self._console.is_terminal}
        body = {"messages": messages, "enable_thinking": self._think, "stream": True, "stream_options": options}
        body |= {"decoding": self._decoding} if self._decoding else {}
        with self._client.stream("POST", "/v1/chat/completions", json=body) as response:
            if response.is_error:
                response.read()
                is_ours = response.headers.get("content-type") == "application/json" and "error" in response.json()
                raise ServerError(response.json()["error"]["message"] if is_ours else f"Status {response.status_code}")
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    if "error" in chunk:
                        raise ServerError(chunk["error"]["message"])
                    yield chunk


def draw_canvas(draft: JsonObject) -> Panel:
    text = Text()
    for piece, confidence, accepted in zip(draft["tokens"], draft["confidence"], draft["accepted"], strict=True):
        style = "green" if accepted else "yellow" if confidence >= 0.5 else "dim red"
        text.append(_cell(piece, style))
    return Panel(text, title=f"block {draft['block'] + 1}, step {draft['step']}", title_align="left")


def draw_passes(passes: Iterable[JsonObject]) -> Panel:
    text = Text()
    for each in passes:
        kept, dropped = each["draft"][: each["kept"]], each["draft"][each["kept"] :][:_SHOWN_DROPPED]
        for pieces, style in ((kept, "green"), (dropped, "red strike"), ([each["written"]], "underline")):
            for piece in pieces:
                text.append(_cell(piece, style))
    legend = "[green]drafted and kept[/], [red strike]dropped[/], [underline]written by a pass[/]"
    return Panel(text, title=legend, title_align="left")


def _cell(piece: str, style: str) -> Text:
    return _plain(piece.replace("\n", "↵") or "·", style)


def _plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL_CHARACTERS.sub("\ufffd", text), style)


def _speed(timings: JsonObject | None) -> str:
    if not timings:
        return ""
    counts = [f"{timings['predicted_n']} tokens", f"{timings['steps']} steps"]
    if timings.get("draft_n"):
        counts.append(f"{timings['draft_n_accepted']} of {timings['draft_n']} drafted tokens kept")
    return ", ".join([*counts, f"{timings['predicted_per_second']:.0f} tokens/s"])
