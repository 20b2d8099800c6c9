"""What came of one row, in the same form for every protocol."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from serve_app.api.in_process import Answer
from serve_app.conversation import JsonObject
from serve_app.errors import IncompleteOutput, InvalidOutput
from serve_app.events import GenerationStats
from serve_app.offline.replies import Choice


@dataclass(frozen=True)
class Outcome:
    reply: str = ""  # its text and its calls, without its reasoning. Of several choices, the first.
    error: str | None = None
    has_missed_its_call: bool = False  # It failed, since the model did not write a call that the request demands.
    first_block_s: float | None = None
    choices: list[GenerationStats] = field(default_factory=list)

    @classmethod
    def of(cls, request: JsonObject, answer: Answer) -> "Outcome":
        firsts = [stats.first_block_at - answer.started for stats in answer.choices if stats.first_block_at]
        first_block_s = min(firsts, default=None)
        if error := answer.body.get("error"):
            has_missed = bool(request.get("tools")) and answer.failure_code in (
                InvalidOutput.code,
                IncompleteOutput.code,
            )
            return cls("", error["message"], has_missed, first_block_s, answer.choices)
        return cls("\n".join(filter(None, _parts(answer.body))), None, False, first_block_s, answer.choices)

    @property
    def shown(self) -> str:
        return self.reply if self.error is None else f"[The request failed: {self.error}]"

    @property
    def is_empty(self) -> bool:
        return self.error is None and not self.reply.strip()

    @property
    def is_cut(self) -> bool:
        return any(stats.finish_reason in ("length", "context") for stats in self.choices)


def _parts(body: JsonObject) -> Iterator[str]:
    """A call's id is random, so it is left out."""
    if "choices" in body:
        choice = Choice.of(body["choices"][0])
        yield choice.text
        yield from (_spelt(call.name, call.arguments) for call in choice.tool_calls)
        return
    for item in body.get("output") or body.get("content") or ():
        match item["type"]:
            case "text":
                yield item["text"]
            case "message":
                yield "".join(part.get("text", "") for part in item["content"])
            case "function_call":
                yield _spelt(item["name"], json.loads(item["arguments"]))
            case "tool_use" | "custom_tool_call":
                yield _spelt(item["name"], item["input"])
            case kind if kind.endswith("_call"):  # Responses has a kind of item for each of its built-in tools.
                yield _spelt(kind, item.get("action") or item.get("operation") or item.get("arguments"))


def _spelt(name: str, arguments: Any) -> str:
    return f"{name}({json.dumps(arguments, ensure_ascii=False, sort_keys=True)})"
