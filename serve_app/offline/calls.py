"""The arguments of a call to `LLM` as requests, and their answers as its result."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from tqdm.auto import tqdm

from serve_app.api.in_process import CHAT, COMPLETIONS, Answer
from serve_app.offline.local_app import LocalApp
from serve_app.offline.replies import JsonObject, Reply, RequestFailed


@dataclass(frozen=True)
class Call:
    path: str
    bodies: list[JsonObject]
    is_list: bool

    async def answered_by(self, app: LocalApp, progress: bool) -> Reply | list[Reply]:
        bodies = await asyncio.to_thread(self._checked_bodies)
        with tqdm(total=len(self.bodies), unit="reply", disable=not (progress and self.is_list)) as bar:
            answers = await app.answers([(self.path, body) for body in bodies], bar.update)
        if self.is_list:
            return await asyncio.to_thread(_all_replies, answers)
        (answer,) = answers
        if error := answer.body.get("error"):
            raise RequestFailed(error["message"], error["code"])
        return Reply.of_response(answer.body)

    def _checked_bodies(self) -> list[JsonObject]:
        """Before any work, so that no finished reply is lost to a value that JSON cannot hold."""
        if any(body.get("stream") for body in self.bodies):
            raise ValueError("To stream, call LLM.stream.")
        return list(map(_as_json, self.bodies))


def chat_call(messages: Any, fields: JsonObject) -> Call:
    if isinstance(messages, str | Mapping):
        return Call(CHAT, [fields | _chat_body(messages)], is_list=False)
    given = list(messages)
    if given and isinstance(given[0], Mapping) and "messages" not in given[0]:
        return Call(CHAT, [fields | _chat_body(given)], is_list=False)
    return Call(CHAT, [fields | _chat_body(each) for each in given], is_list=True)


def completion_call(prompts: Any, fields: JsonObject) -> Call:
    if isinstance(prompts, str | Mapping):
        return Call(COMPLETIONS, [fields | _completion_body(prompts)], is_list=False)
    given = list(map(_plain, prompts))
    if given and isinstance(given[0], int):
        return Call(COMPLETIONS, [fields | _completion_body(given)], is_list=False)
    return Call(COMPLETIONS, [fields | _completion_body(each) for each in given], is_list=True)


def streamed_body(messages: Any, drafts: bool, fields: JsonObject) -> JsonObject:
    options = {"include_usage": True, "include_drafts": drafts}
    return _as_json(fields | _chat_body(messages) | {"stream_options": options})


class _ArrayEncoder(json.JSONEncoder):
    def default(self, value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else super().default(value)


def _as_json(body: JsonObject) -> JsonObject:
    """NumPy's and torch's numbers become Python's, wherever they are."""
    return json.loads(json.dumps(body, cls=_ArrayEncoder))


def _chat_body(given: Any) -> JsonObject:
    if isinstance(given, str):
        return {"messages": [{"role": "user", "content": given}]}
    if isinstance(given, Mapping) and "messages" in given:
        return {**given, **_chat_body(given["messages"])}
    if isinstance(given, Mapping):
        return {"messages": [given]}
    if isinstance(given, Iterable):
        return {"messages": list(given)}
    return {"messages": given}  # The server refuses it, in its own words.


def _completion_body(given: Any) -> JsonObject:
    if isinstance(given, Mapping):
        return {"prompt": None, **given}
    return {"prompt": given}


def _plain(prompt: Any) -> Any:
    """Token ids often come as NumPy's or torch's arrays."""
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt


def _all_replies(answers: list[Answer]) -> list[Reply]:
    replies = [Reply.of_response(answer.body) if answer.status == HTTPStatus.OK else None for answer in answers]
    failed = [index for index, reply in enumerate(replies) if reply is None]
    if failed:
        error = answers[failed[0]].body["error"]
        summary = f"{len(failed)} of {len(answers)} requests failed, first the one at index {failed[0]}"
        others = "The other replies are in this error's `replies`."
        raise RequestFailed(f"{summary}: {error['message'].rstrip('.')}. {others}", error["code"], replies)
    return [reply for reply in replies if reply]
