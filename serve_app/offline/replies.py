"""What `LLM` returns: the server's JSON, as typed records."""

import json
from dataclasses import dataclass, field
from typing import Any

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: JsonObject  # A custom tool's text is under "input".

    @classmethod
    def of(cls, call: JsonObject) -> "ToolCall":
        if custom := call.get("custom"):
            return cls(call["id"], custom["name"], {"input": custom["input"]})
        return cls(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int
    reasoning_tokens: int

    @classmethod
    def of(cls, usage: JsonObject) -> "Usage":
        flat = usage | usage["prompt_tokens_details"] | usage["completion_tokens_details"]
        return cls(**{name: flat[name] for name in cls.__dataclass_fields__})


@dataclass(frozen=True)
class Choice:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: str | None
    token_ids: list[int] = field(repr=False)  # with `return_token_ids`
    logprobs: list[float] = field(repr=False)  # with `logprobs`

    @classmethod
    def of(cls, choice: JsonObject) -> "Choice":
        said = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        calls = list(map(ToolCall.of, said.get("tool_calls", [])))
        token_ids = choice.get("token_ids", [])
        scores = choice.get("logprobs") or {}
        logprobs = scores.get("token_logprobs") or [entry["logprob"] for entry in scores.get("content", [])]
        if "token_ids" in choice:  # With `echo` the prompt's come first.
            logprobs = logprobs[len(logprobs) - len(token_ids) :]
        return cls(
            text=said.get("content") or "",
            reasoning=said.get("reasoning", ""),
            tool_calls=calls,
            finish_reason=choice.get("finish_reason"),
            token_ids=token_ids,
            logprobs=logprobs,
        )


@dataclass(frozen=True)
class Reply(Choice):
    """Its own text and so on are the first choice's."""

    usage: Usage
    timings: dict[str, float] = field(repr=False)
    choices: list[Choice] = field(repr=False)
    response: JsonObject = field(repr=False)  # the whole body, with any log probabilities

    @classmethod
    def of_response(cls, response: JsonObject) -> "Reply":
        choices = list(map(Choice.of, response["choices"]))
        costs: JsonObject = {"usage": Usage.of(response["usage"]), "timings": response["timings"]}
        return cls(**vars(choices[0]), **costs, choices=choices, response=response)

    @property
    def prompt_token_ids(self) -> list[int]:
        """With `return_token_ids`."""
        return self.response.get("prompt_token_ids") or self.response["choices"][0].get("prompt_token_ids", [])

    @property
    def message(self) -> JsonObject:
        """To append to the conversation."""
        return self.response["choices"][0].get("message") or {"role": "assistant", "content": self.text}


@dataclass(frozen=True)
class Draft:
    """The best guess at each position of a block, after one step."""

    block: int
    step: int
    tokens: list[str]
    confidence: list[float]
    accepted: list[bool]

    @property
    def text(self) -> str:
        return "".join(self.tokens)


@dataclass(frozen=True)
class Chunk(Choice):
    """What choice `index` has added. The last chunk has only `usage` and `timings`."""

    index: int
    draft: Draft | None
    passes: list[JsonObject]  # causal decoding's drafts
    usage: Usage | None
    timings: dict[str, float] | None

    @classmethod
    def of_event(cls, event: JsonObject) -> "Chunk":
        (choice,) = event["choices"] or [{"index": 0}]
        drafts: JsonObject = {
            "draft": event.get("draft") and Draft(**event["draft"]),
            "passes": event.get("passes", []),
        }
        costs: JsonObject = {"usage": event["usage"] and Usage.of(event["usage"]), "timings": event.get("timings")}
        return cls(**vars(Choice.of(choice)), index=choice["index"], **drafts, **costs)


class RequestFailed(ValueError):
    """The message is the server's. After a list, `replies` has all the others, with None in each failure's place."""

    def __init__(self, message: str, code: str | None = None, replies: list[Reply | None] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.replies = replies or []
