"""Every entry that the SDKs' types allow in a history is accepted, and it or a line about it reaches the prompt."""

import json
import re
from collections import defaultdict

import pytest
from anthropic.types import MessageParam
from anthropic.types.beta import BetaMessageParam
from openai.types.beta import BetaResponseInputItemParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam

from tests.support.sdk_types import examples, marker

BEFORE = {"role": "user", "content": "Before."}
AFTER = [{"role": "assistant", "content": "Seen."}, {"role": "user", "content": "After."}]
# What is in these fields is the point of an entry, so a line about it is not enough.
SAID = {"text", "content", "refusal", "output", "result", "stdout", "stderr", "logs", "code", "diff", "command"}
SAID |= {"commands", "query", "queries", "pattern", "current_time"}
# These only comment on a text, and use some of the same names.
UNSAID = {"citations", "annotations", "logprobs", "acknowledged_safety_checks"}
SILENT = {
    "thinking": "The model keeps its thoughts only until the user speaks again.",
    "redacted_thinking": "It is a thought.",
    "reasoning": "It is a thought.",
    "fallback": "The SDK says that it is not rendered.",
    "configuration_update": "It changes settings.",
    "additional_tools": "Tools that OpenAI defines are named in a header.",
    "tool_search_output": "Tools that OpenAI defines are named in a header.",
}


def by_kind(*unions):
    kinds = defaultdict(dict)
    for entry in (each for union in unions for each in examples(union)):
        kinds[kind_of(entry)][json.dumps(entry, sort_keys=True)] = entry
    return {kind: list(entries.values()) for kind, entries in kinds.items()}


def kind_of(entry):
    """That of a message's one part, if it has parts."""
    if "role" in entry and isinstance(entry.get("content"), list):
        return entry["content"][0]["type"]
    return entry.get("type") or entry.get("role") or "item_reference"


def each_kind(kinds):
    return pytest.mark.parametrize(("kind", "entries"), kinds.items(), ids=list(kinds))


def said_in(value, field=""):
    if isinstance(value, dict):
        return [text for name, each in value.items() if name not in UNSAID for text in said_in(each, name)]
    if isinstance(value, list):
        return [text for each in value for text in said_in(each, field)]
    return [value] if field in SAID and value == marker(field) else []


def without_innermost(entry):
    """Without the most deeply nested of its parts, or None if it has no parts."""
    for field in ("content", "output"):
        if isinstance(entry.get(field), list) and entry[field]:
            inner = without_innermost(entry[field][0])
            return entry | {field: [inner] if inner else []}
    return None


def check(prompt_of, kind, entry):
    prompt = prompt_of([entry])
    if kind not in SILENT:
        said = [] if kind == "image_generation_call" else said_in(entry)  # Its result is an image.
        assert [text for text in said if text not in prompt] == [], entry
        emptied = without_innermost(entry)
        assert prompt != prompt_of([emptied] if emptied else []), entry


def prompts(server, path, field, **fields):
    seen = {}

    def prompt_of(entries):
        key = json.dumps(entries)
        if key not in seen:
            response = server.post(path, {field: [BEFORE, *entries, *AFTER]} | fields)
            assert response.status_code == 200, (entries, response.text)
            seen[key] = server.model.prompt
        return seen[key]

    return prompt_of


@each_kind(by_kind(ChatCompletionMessageParam))
def test_chat(server, kind, entries):
    prompt_of = prompts(server, "/chat", "messages", max_tokens=1)
    for entry in entries:
        if entry.keys() <= {"role", "name"}:  # An assistant may say nothing.
            prompt_of([entry])
        else:
            check(prompt_of, kind, entry)


@each_kind(by_kind(MessageParam, BetaMessageParam))
def test_messages(server, kind, entries):
    prompt_of = prompts(server, "/v1/messages", "messages", max_tokens=1)
    for entry in entries:
        if "content" not in entry:  # The SDK says that a system message without content needs an option.
            prompt_of([entry | {"output_config": {"effort": "low"}}])
        elif kind == "compaction" and not entry["content"][0].keys() & {"content", "tool_changes"}:  # It failed.
            prompt_of([entry])
        else:
            check(prompt_of, kind, entry)


ITEMS = by_kind(ResponseInputItemParam, BetaResponseInputItemParam)
del ITEMS["item_reference"]  # It is whatever it refers to.
CALL = {"type": "function_call", "call_id": marker("call_id"), "name": "earlier"}


@each_kind(ITEMS)
def test_responses(server, kind, entries):
    prompt_of = prompts(server, "/v1/responses", "input", max_output_tokens=1, store=False)
    for entry in entries:
        check(lambda items: prompt_of([CALL, *items]), kind, entry)


@each_kind(ITEMS)
def test_only_an_attachment_or_a_request_for_compaction_is_refused_at_the_end(server, kind, entries):
    for entry in entries:
        body = {"input": [BEFORE, CALL, entry], "max_output_tokens": 1, "store": False}
        response = server.post("/v1/responses", body)
        if not response.is_success and kind != "compaction_trigger":
            assert re.search("image|screenshot|file|audio|video", entry["content"][0]["type"]), (entry, response.text)


@each_kind(ITEMS)
def test_a_stored_item_is_shown_as_it_was_the_first_time(server, kind, entries):
    for entry in entries:
        first = server.post("/v1/responses", {"input": [BEFORE, CALL, entry, *AFTER], "max_output_tokens": 1})
        prompt = server.model.prompt
        body = {"input": "And?", "previous_response_id": first.json()["id"], "max_output_tokens": 1}
        assert server.post("/v1/responses", body).status_code == 200, entry
        assert server.model.prompt.startswith(prompt), entry
