"""A terminal client that shows the canvas as it is denoised, or the drafts that causal decoding keeps."""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import httpx
from rich.console import Console, Group, RenderableType
from rich.live import Live

from serve_app.conversation import JsonObject
from serve_app.jobs import Decoding
from serve_app.terminal.drawing import draw_canvas, draw_passes, plain

_LIVE_TAIL = 600  # characters of finished text that stay above the canvas
_LIVE_PASSES = 60
_DECODING_COMMANDS: dict[str, Decoding] = {"/causal": "causal", "/diffusion": "diffusion"}


class ServerError(Exception):
    pass


@dataclass
class _Reply:
    """What has come of a reply so far."""

    thought: str = ""
    answer: str = ""
    canvas: JsonObject | None = None
    passes: deque[JsonObject] = field(default_factory=lambda: deque(maxlen=_LIVE_PASSES))
    timings: JsonObject | None = None

    def add(self, chunk: JsonObject) -> None:
        delta = chunk["choices"][0]["delta"]
        self.thought += delta.get("reasoning", "")
        self.answer += delta.get("content", "")
        self.canvas = chunk.get("draft")
        self.passes += chunk.get("passes", [])
        self.timings = chunk.get("timings")

    def live_view(self) -> Group:
        text = self.answer or self.thought
        parts: list[RenderableType] = [plain(text[-_LIVE_TAIL:])]
        if self.canvas:
            parts.append(draw_canvas(self.canvas))
        if self.passes:
            parts.append(draw_passes(self.passes))
        return Group(*parts)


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
        headers = {}
        if api_key:
            headers["authorization"] = f"Bearer {api_key}"
        timeout = httpx.Timeout(120, connect=5)
        self._client = httpx.Client(base_url=url.rstrip("/").removesuffix("/v1"), headers=headers, timeout=timeout)
        self._think = think
        self._console = console
        self._decoding = decoding
        self._opening = []
        if system:
            self._opening.append({"role": "system", "content": system})
        self._messages = list(self._opening)

    def run(self) -> int:
        """Chats until the user leaves. Returns the exit status, which is 1 if the last request failed."""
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
            elif line in _DECODING_COMMANDS:
                self._decoding = _DECODING_COMMANDS[line]
                console.print(f"Decoding is {self._decoding}.", style="dim")
            elif line:
                status = self._ask(line)

    def _ask(self, question: str) -> int:
        messages = [*self._messages, {"role": "user", "content": question}]
        reply = _Reply()
        problem = None
        try:
            with Live(console=self._console, transient=True, auto_refresh=False) as live:
                for chunk in self._chunks(messages):
                    reply.add(chunk)
                    live.update(reply.live_view(), refresh=True)
        except KeyboardInterrupt:
            pass  # It stops this reply, not the chat.
        except httpx.HTTPError as error:
            problem = f"No answer from {self._client.base_url}: {error}. Is `easel serve` running?"
        except ServerError as error:
            problem = str(error)
        self._print(reply, problem)
        if reply.answer:
            self._messages = [*messages, {"role": "assistant", "content": reply.answer}]
        return int(problem is not None)

    def _print(self, reply: _Reply, problem: str | None) -> None:
        if any(each["draft"] for each in reply.passes):
            self._console.print(draw_passes(reply.passes))
        paragraphs = [
            (reply.thought.strip(), "dim italic"),
            (reply.answer, ""),
            (problem, "red"),
            (_speed(reply.timings), "dim"),
        ]
        for text, style in paragraphs:
            if text:
                self._console.print(plain(text, style), soft_wrap=True)

    def _chunks(self, messages: list[dict[str, str]]) -> Iterator[JsonObject]:
        options = {"include_drafts": self._console.is_terminal}
        body = {"messages": messages, "enable_thinking": self._think, "stream": True, "stream_options": options}
        if self._decoding:
            body["decoding"] = self._decoding
        with self._client.stream("POST", "/v1/chat/completions", json=body) as response:
            if response.is_error:
                raise ServerError(_error_message(response))
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    if "error" in chunk:
                        raise ServerError(chunk["error"]["message"])
                    yield chunk


def _error_message(response: httpx.Response) -> str:
    """A proxy in front of the server may answer in any form."""
    response.read()
    if response.headers.get("content-type") == "application/json" and "error" in response.json():
        return response.json()["error"]["message"]
    return f"Status {response.status_code}"


def _speed(timings: JsonObject | None) -> str:
    if not timings:
        return ""
    counts = [f"{timings['predicted_n']} tokens", f"{timings['steps']} steps"]
    if timings.get("draft_n"):
        counts.append(f"{timings['draft_n_accepted']} of {timings['draft_n']} drafted tokens kept")
    return ", ".join([*counts, f"{timings['predicted_per_second']:.0f} tokens/s"])
