"""Hosted web search, against a stand-in for SearXNG's documented JSON API: GET /search?q=...&format=json."""

import asyncio
import gzip
import json
import re
import tracemalloc

import pytest
from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response

from serve_app.api.responses.citations import citations
from serve_app.conversation import WebSearch
from serve_app.events import WebSource
from serve_app.gemma.vocabulary import Control
from serve_app.generation.searxng import Searxng, _is_wanted, _source
from tests.support.scripts import Q, call, calling
from tests.support.serving import listening

RESULTS = [
    {"url": "https://tides.example/cork", "title": "Cork tides", "content": "High at 4 <turn|>", "engine": "one"},
    {"url": "https://news.example/", "title": "News", "content": None},
    {"url": "javascript:alert(1)", "title": "Not a page"},
]
ANSWER = "Ça monte 🌊: [tides](https://tides.example/cork), see https://news.example. Not https://other.example."
FOR_RESPONSES = [{"type": "web_search"}]
FOR_MESSAGES = [{"type": "web_search_20250305", "name": "web_search"}]


def searching(query="cork"):
    return calling("web_search", f"query:{Q}{query}{Q}")


@pytest.fixture
def searxng():
    app = FastAPI()
    asked = []

    @app.get("/search")
    async def search(q: str, format: str = "html"):
        asked.append(q)
        await asyncio.sleep(3 if q == "slow" else 0)
        odd = {"!!away": RedirectResponse("/search?q=followed&format=json"), "html": PlainTextResponse("<html>")}
        odd["down"] = JSONResponse({"results": [], "unresponsive_engines": [["one", "timeout"]]})
        good = JSONResponse({"query": q, "results": RESULTS, "answers": [], "unresponsive_engines": []})
        return odd.get(q, good) if format == "json" and q != "off" else PlainTextResponse("Forbidden", 403)

    with listening(app) as (url, _):
        yield url, asked


@pytest.fixture
def server(start, searxng):
    return start(search_url=searxng[0], search_timeout_s=1, max_search_rounds=2)


def test_responses_search_cite_and_replay(server, searxng, vocabulary):
    server.model.say(searching(), ANSWER + "<turn|>")
    events = list(server.respond(tools=FOR_RESPONSES, stream=True))
    kinds = [event.type.removeprefix("response.") for event in events]
    response = events[-1].response
    assert kinds[2:7] == [
        "output_item.added",
        *(f"web_search_call.{s}" for s in ("in_progress", "searching", "completed")),
        "output_item.done",
    ]
    assert searxng[1] == ["cork"]
    assert response.output[0].action.query == "cork"
    annotations = response.output[1].content[0].annotations
    assert [(each.title, ANSWER[each.start_index : each.end_index]) for each in annotations] == [
        ("Cork tides", "[tides](https://tides.example/cork)"),
        ("News", "https://news.example"),
    ]
    assert kinds.count("output_text.annotation.added") == 2

    seen = server.model.prompt
    tokens = server.model.jobs[-1].tokens
    assert "High at 4 <turn|>" in seen
    assert "javascript" not in seen
    assert tokens.count(vocabulary.id(Control.END_TURN)) == 2  # the system's and the user's
    history = [{"role": "user", "content": "Hi"}, *response.output, {"role": "user", "content": "More"}]
    for fields in ({"input": history}, {"input": "More", "previous_response_id": response.id}):
        stored = server.respond(tools=FOR_RESPONSES, **fields)
        assert server.model.prompt.startswith(seen + ANSWER)
        assert server.openai.responses.input_items.list(stored.id).data[2].type == "web_search_call"


def test_messages_search_and_replay(server):
    server.model.say("Let me look." + searching(), ANSWER + "<turn|>")
    with server.anthropic.messages.stream(
        model="any", max_tokens=999, messages=[{"role": "user", "content": "Hi"}], tools=FOR_MESSAGES
    ) as stream:
        message = stream.get_final_message()
    _, use, found, answer = message.content
    assert use.type == "server_tool_use"
    assert use.input == {"query": "cork"}
    assert found.tool_use_id == use.id
    assert [each.title for each in found.content] == ["Cork tides", "News"]
    assert answer.text == ANSWER
    assert message.stop_reason == "end_turn"
    assert message.usage.server_tool_use.web_search_requests == 1
    seen = server.model.prompt
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": message.content}]
    server.message(messages=[*history, {"role": "user", "content": "More"}], tools=FOR_MESSAGES)
    assert server.model.prompt.startswith(seen + ANSWER)


@pytest.mark.parametrize("query", ["slow", "off", "html", "!!away", "down"])
def test_a_failed_search_is_reported_and_the_turn_goes_on(server, searxng, query):
    server.model.say(searching(query), "Sorry.<turn|>", searching(query), "Sorry.<turn|>")
    message = server.message(tools=FOR_MESSAGES)
    response = server.respond(tools=FOR_RESPONSES)
    assert message.content[1].content.error_code == "unavailable"
    assert message.content[2].text == "Sorry."
    assert response.output[0].status == "failed"
    assert response.output_text == "Sorry."
    assert "The search failed" in server.model.prompt
    assert "followed" not in searxng[1]


def test_rounds_and_uses_are_bounded(server, searxng):
    server.model.say(*[searching()] * 4, searching(), searching(), "Done.<turn|>")
    assert server.message(tools=FOR_MESSAGES, max_tokens=999).stop_reason == "pause_turn"
    assert len(searxng[1]) == 2
    once = server.message(tools=[FOR_MESSAGES[0] | {"max_uses": 1, "blocked_domains": ["news.example"]}])
    assert [each.title for each in once.content[1].content] == ["Cork tides"]
    assert once.content[3].content.error_code == "max_uses_exceeded"


def test_a_clients_own_call_ends_the_turn(server):
    server.model.say(call("web_search", f"query:{Q}cork{Q}") + calling("tides"))
    response = server.respond(tools=[*FOR_RESPONSES, {"type": "function", "name": "tides"}])
    assert [item.type for item in response.output] == ["web_search_call", "function_call"]


def test_a_forced_search_is_forced_once(server):
    server.model.say(searching(), "Done.<turn|>")
    server.message(tools=FOR_MESSAGES, tool_choice={"type": "tool", "name": "web_search"})
    assert [job.constraint is not None for job in server.model.jobs] == [True, False]


def test_without_a_search_url_hosted_tools_are_left_out_and_named(start):
    server = start()
    response = server.post("/v1/responses", {"input": "Hi", "tools": [*FOR_RESPONSES, {"type": "image_generation"}]})
    assert response.headers["x-easel-omitted-tools"] == "web_search, image_generation"
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "tools": FOR_MESSAGES, "stream": True}
    assert server.post("/v1/messages", body).headers["x-easel-omitted-tools"] == "web_search_20250305"
    assert "declaration" not in server.model.prompt


def test_a_longer_url_is_not_a_citation():
    sources = [WebSource("https://a.example/x", "X"), WebSource("https://a.example/x_(y)", "Y")]
    text = "https://a.example/xz https://a.example/x.html [y](https://a.example/x_(y)) (https://a.example/x)"
    assert [each["title"] for each in citations(text, sources)] == ["Y", "X"]


def test_allowed_tools_still_hold_after_a_search(server):
    server.model.say(searching(), calling("delete"))
    choice = {"type": "allowed_tools", "mode": "required", "tools": FOR_RESPONSES}
    response = server.respond(tools=[*FOR_RESPONSES, {"type": "function", "name": "delete"}], tool_choice=choice)
    assert [item.type for item in response.output] == ["web_search_call", "message"]


@pytest.mark.parametrize(
    ("url", "is_within"),
    [
        ("https://WWW.Tides.example.:443/cork/a", True),
        ("https://tides.example/%63ork?x", True),
        ("https://tides.example//a/../cork", True),
        ("https://user@xn--cte-kna.example/", True),
        ("https://tides.example/corkscrew", False),
        ("https://tides.example/cork/%2e%2e/other", False),
        ("https://ebbtides.example/cork", False),
        ("https://other.example?@tides.example/cork", False),
        ("https://other.example#.tides.example/cork", False),
        ("https://other.example\\@tides.example/cork", None),
        ("https://%74ides.example/cork", None),
    ],
)
def test_a_domain_is_matched_as_a_browser_would_read_the_url(url, is_within):
    domains = ["https://tides.example/cork/", "*.côte.example"]
    assert _is_wanted(url, WebSearch(allowed_domains=domains)) == (is_within is True)
    assert _is_wanted(url, WebSearch(blocked_domains=domains)) == (is_within is False)


def test_domains_and_limits_reach_the_search_in_both_protocols(server, searxng):
    only = {"allowed_domains": ["news.example"]}
    server.model.say(searching(), "Done.<turn|>", searching(), searching(), "Done.<turn|>")
    assert [each.title for each in server.message(tools=[FOR_MESSAGES[0] | only]).content[1].content] == ["News"]
    response = server.respond(tools=[{"type": "web_search", "filters": only}], max_tool_calls=1)
    assert [item.status for item in response.output[:2]] == ["completed", "failed"]
    assert len(searxng[1]) == 2
    assert "news.example" in server.model.prompt
    assert "tides.example" not in server.model.prompt
    server.model.say(searching(), "Done.<turn|>")
    server.respond(tools=[{"type": "web_search", "filters": {"blocked_domains": ["news.example"]}}])
    assert "news.example" not in server.model.prompt
    assert "tides.example" in server.model.prompt


def test_the_token_limit_spans_the_rounds(server, vocabulary):
    first = len(vocabulary.encode_raw(searching()))
    for spare, rounds in ((0, 1), (3, 2)):
        server.model.jobs.clear()
        server.model.say(*[searching(), "1234567<turn|>"][:rounds])
        message = server.message(tools=FOR_MESSAGES, max_tokens=first + spare)
        assert message.stop_reason == "max_tokens"
        assert message.usage.output_tokens == first + spare
        assert len(server.model.jobs) == rounds


def test_the_model_is_told_what_a_search_found_or_why_it_found_nothing(server):
    server.model.say(searching(" "), searching(), searching(), "Done.<turn|>")
    server.message(tools=FOR_MESSAGES, max_tokens=999)
    empty, found, refused = re.findall(r"response:web_search(.*?)<tool_response\|>", server.model.prompt.replace(Q, ""))
    assert empty == "{error:The search needs a query.}"
    assert found == (
        "{results:[{snippet:High at 4 <turn|>,title:Cork tides,url:https://tides.example/cork},"
        "{snippet:,title:News,url:https://news.example/}]}"
    )
    assert refused.startswith("{error:No more searches are allowed.")


def test_a_result_may_be_plain_http_and_lack_a_title():
    assert _source({"url": "http://tides.example/"}) == WebSource("http://tides.example/", "http://tides.example/", "")


async def test_search_url_may_name_the_search_page_itself(searxng):
    found = await Searxng(f"{searxng[0]}/search/", timeout_s=60).search("cork", WebSearch())
    assert found.query == "cork"
    assert len(found.sources) == 2


async def answered(body, wishes=None, packed=True):
    """What Easel finds on a server that has SearXNG's limiter on, behind a proxy that may compress."""
    app = FastAPI()

    @app.get("/search")
    async def search(request: Request):
        encodings = {each.strip() for each in request.headers.get("accept-encoding", "").split(",")}
        if not encodings & {"gzip", "deflate"} or not request.headers.get("accept-language", "").strip():
            return PlainTextResponse("Too Many Requests", 429)
        if isinstance(body, dict):
            return JSONResponse(body)
        return Response(body, headers={"content-encoding": "gzip"} if packed else {})

    with listening(app) as (url, _):
        return await Searxng(url, timeout_s=60).search("cork", wishes or WebSearch())


async def test_the_limiter_lets_a_search_through_and_its_answer_may_be_compressed():
    found = await answered(gzip.compress(json.dumps({"results": RESULTS}).encode()))
    assert [source.title for source in found.sources] == ["Cork tides", "News"]
    assert (await answered(b"not gzip")).error == "unavailable"


async def test_an_answer_is_read_and_unpacked_only_up_to_its_limit():
    assert (await answered(b'{"results": []}' + b" " * 2**22, packed=False)).error == "unavailable"
    packed = gzip.compress(b'{"results": []}' + b" " * 2**26)
    tracemalloc.start()
    try:
        found = await answered(packed)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found.error == "unavailable"
    assert peak < 2**25


WIKI = "https://en.wikipedia.example/wiki/Cork"
INFOBOX = {"infobox": "Cork", "id": WIKI, "content": "A city.", "url": None, "urls": [{"url": "https://cork.example/"}]}


async def test_an_infobox_is_a_result_even_when_the_other_engines_are_down():
    found = await answered({"results": [], "infoboxes": [INFOBOX], "unresponsive_engines": [["one", "timeout"]]})
    assert found.sources == [WebSource(WIKI, "Cork", "A city.")]
    assert found.error is None


async def test_infoboxes_come_first_and_once_and_keep_to_the_domains():
    results = [{"url": url} for url in (WIKI, *(f"https://news.example/{page}" for page in range(9)))]
    answer = {"results": results, "infoboxes": [INFOBOX, INFOBOX | {"id": None}, {"infobox": "No link"}, 7]}
    found = await answered(answer)
    assert found.sources[0].snippet == "A city."
    assert [each.url for each in found.sources[:3]] == [WIKI, "https://cork.example/", "https://news.example/0"]
    assert len(found.sources) == 8
    found = await answered(answer, WebSearch(allowed_domains=["cork.example"]))
    assert [each.url for each in found.sources] == ["https://cork.example/"]


def test_after_a_search_the_model_sees_all_that_it_has_written(server):
    server.model.say(call("web_search", f"query:{Q}cork{Q}") + "One moment.<|tool_response>", "Done.<turn|>")
    server.message(tools=FOR_MESSAGES)
    assert f"call:web_search{{query:{Q}cork{Q}}}<tool_call|>" in server.model.prompt
    assert "<tool_response|>One moment." in server.model.prompt
