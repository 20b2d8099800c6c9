"""Each request field of the SDKs is read, to be honoured or refused, or the manual lists it as ignored."""

import re
import typing

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_message_params
from openai.types.beta import response_create_params as beta_response_params
from openai.types.chat import completion_create_params
from openai.types.responses import input_token_count_params, response_create_params
from pydantic import AliasChoices, BaseModel

from serve_app.api.chat.schema import ChatRequest
from serve_app.api.messages.schema import MessagesRequest
from serve_app.api.responses.schema import ResponsesRequest
from tests.support.manual import DOCS
from tests.support.sdk_types import examples, fields_of, records_in

HI = [{"role": "user", "content": "Hi"}]
HEADERS = {"betas", "user_profile_id", "workspace_id"}  # The SDKs do not send these in the body.
# Content has tests of its own, and the fields of tools and of the choice among them depend on their types.
NOT_ENTERED = {"messages", "input", "system", "content", "tools", "tool_choice"}
PROTOCOLS = pytest.mark.parametrize(
    ("page", "path", "body", "schema", "records"),
    [
        ("chat.md", "/chat", {"messages": HI}, ChatRequest, [completion_create_params.CompletionCreateParamsStreaming]),
        (
            "messages.md",
            "/v1/messages",
            {"messages": HI, "max_tokens": 9},
            MessagesRequest,
            [
                message_create_params.MessageCreateParamsStreaming,
                message_count_tokens_params.MessageCountTokensParams,
                beta_message_params.MessageCreateParamsStreaming,
                beta_count_params.MessageCountTokensParams,
            ],
        ),
        (
            "responses.md",
            "/v1/responses",
            {"input": HI},
            ResponsesRequest,
            [
                response_create_params.ResponseCreateParamsStreaming,
                input_token_count_params.InputTokenCountParams,
                beta_response_params.ResponseCreateParamsStreaming,
            ],
        ),
    ],
    ids=["chat", "messages", "responses"],
)


def listed(page, verb):
    """The names in the paragraph that has the verb in bold, and in any list that it opens."""
    found = re.search(rf"\*\*{verb}\*\*(?::\n\n)?(.*?)\n\n", (DOCS / page).read_text(), re.DOTALL)
    return set(re.findall(r"`([\w.]+)", found[1]))


def models_in(hint):
    if isinstance(hint, type) and issubclass(hint, BaseModel):
        return [hint]
    return [model for each in typing.get_args(hint) for model in models_in(each)]


def read_by(models):
    """The type of each field, under each of its names."""
    read = {}
    for model in models:
        for name, field in model.model_fields.items():
            alias = field.validation_alias or name
            read |= dict.fromkeys(alias.choices if isinstance(alias, AliasChoices) else [alias], field.annotation)
    return read


def unread(records, models, prefix=""):
    """The path of each field that the models do not have. They read an object without a model as a whole."""
    read = read_by(models)
    for record in records:
        for name, (hint, _) in fields_of(record).items():
            if name not in read:
                yield prefix + name
            elif models_in(read[name]) and name not in NOT_ENTERED:
                yield from unread(records_in(hint), models_in(read[name]), f"{prefix}{name}.")


@PROTOCOLS
def test_no_field_is_dropped_without_a_word(page, path, body, schema, records):
    refused = listed(page, "refuses")
    dropped = set(unread(records, [schema])) - HEADERS - listed(page, "ignores")
    assert {each for each in dropped if each.rpartition(".")[0] not in refused} == set()


@PROTOCOLS
def test_a_field_that_is_listed_as_ignored_is_accepted_and_changes_nothing(server, page, path, body, schema, records):
    body = body | {"seed": 1}
    server.post(path, body)
    hints = {name: hint for record in records for name, (hint, _) in fields_of(record).items()}
    for name in listed(page, "ignores") & hints.keys():
        for value in examples(hints[name]):
            assert server.post(path, body | {name: value}).status_code == 200, name
    assert len({(tuple(job.tokens), job.sampling, job.max_tokens) for job in server.model.jobs}) == 1
    assert len(server.model.jobs) > 5
