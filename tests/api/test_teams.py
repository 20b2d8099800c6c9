"""A key's limit and its view of the metrics, and the fields that divide a key's share."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from itertools import count

import pytest

from deployments import request_counts
from deployments.request_counts import RequestCounts
from deployments.scraping import Merged
from serve_app.api.auth import keys
from serve_app.api.auth.keys import Identity
from serve_app.api.auth.keys_file import Entry, read_keys_file
from serve_app.api.auth.request_limits import RequestLimits
from serve_app.errors import KeyLimitReached, StartupError
from tests.support.manual import blocks
from tests.support.serving import eventually

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/chat": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 9},
    "/v1/responses": {"input": "Hi"},
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
    "/v1/systemone": {"state": "a", "questions": {"q": {"type": "noul"}}},
}
TEAM = Identity("team", "owner", max_requests=2)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "REREAD_S", 0.02)
    return tmp_path / "keys.yaml"


def test_the_manuals_file(file):
    file.write_text(blocks("composing.md", "Teams", "yaml")[0])
    entries = read_keys_file(str(file)).entries
    assert [(len(each.keys), each.max_requests, each.is_admin) for each in entries.values()] == [
        (2, 2, False),
        (1, None, True),
    ]


def test_a_mapping_as_people_save_it(file):
    file.write_bytes("a:\r\n  Keys: 012\r\n\r\n  MAX_REQUESTS: '3'\r\n  admin: Yes\r\nb: k\r\n".encode("utf-8-sig"))
    assert read_keys_file(str(file)).entries == {"a": Entry(["012"], 3, True), "b": Entry(["k"])}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{keys: secret, max_request: 2}", "not one of keys, max_requests, admin"),
        ("{secret: 2}", "not one of"),
        ("{max_requests: 2}", "a mapping with `keys`"),
        ("{keys: secret, keys: other}", "has keys twice"),
        ("{keys: secret, max_requests: 0}", "whole number above 0"),
        ("{keys: secret, max_requests: 1.5}", "whole number above 0"),
        ("{keys: secret, max_requests: [2]}", "whole number above 0"),
        ("{keys: secret, admin: secret}", "true or false"),
    ],
)
def test_a_mistake_is_named_by_its_line_and_never_quoted(file, entry, cause):
    file.write_text(f"first: k\nteam: {entry}\n")
    with pytest.raises(StartupError, match=f"at line 2, .*{cause}") as raised:
        read_keys_file(str(file))
    assert "secret" not in str(raised.value)


def test_a_name_at_its_limit_gets_429_until_a_request_ends_and_no_other_name_does(start, file):
    file.write_text("team: {keys: [a, b], max_requests: 1}\nother: c\n")
    server = start(api_keys_file=str(file))
    release = asyncio.Event()
    server.model.say([release, "Done.<turn|>"])

    def post(key, path="/chat"):
        return server.post(path, BODIES.get(path, {"messages": HI}), headers={"x-api-key": key})

    with ThreadPoolExecutor() as pool:
        first = pool.submit(post, "a")
        eventually(lambda: server.model.open_jobs)
        refusals = {path: post("b", path) for path in BODIES}
        others = [post("c"), post("b", "/v1/messages/count_tokens")]
        server.loop.call_soon_threadsafe(release.set)
    assert {reply.status_code for reply in refusals.values()} == {429}
    assert all("max_requests is 1" in reply.text and "retry-after" in reply.headers for reply in refusals.values())
    assert refusals["/v1/messages"].json()["error"]["type"] == "rate_limit_error"
    assert [reply.status_code for reply in (*others, first.result(), post("b"))] == [200] * 4


def test_a_request_that_fails_or_is_abandoned_gives_its_place_back(start, file):
    file.write_text("team: {keys: a, max_requests: 1}\n")
    server = start(api_keys_file=str(file))
    server.http.headers["x-api-key"] = "a"
    assert server.post("/chat", {"messages": HI, "canvas_length": 9999}).status_code == 400
    server.model.say(["Some words", asyncio.Event()])
    with server.http.stream("POST", "/chat", json={"messages": HI, "stream": True}) as stream:
        next(stream.iter_lines())
    eventually(lambda: server.post("/chat", {"messages": HI}).status_code == 200)


def test_a_change_to_the_limit_takes_effect_without_a_restart(start, file):
    file.write_text("team: {keys: a, max_requests: 1}\n")
    server = start(api_keys_file=str(file))
    file.write_text("team: {keys: a, max_requests: 5, admin: true}\n")

    def identity():
        server.http.get("/v1/models", headers={"x-api-key": "a"})
        return eventually(lambda: server.contexts)[-1].identity

    eventually(lambda: identity().max_requests == 5)
    assert identity().is_admin


def ingresses(shared, names):
    async def exchange(name, numbers, own):
        number = next(numbers)
        await asyncio.sleep(0)
        return await shared.exchange(name, number, own)

    return [RequestLimits(partial(exchange, name, count())) for name in names]


async def test_the_limit_holds_over_ingress_replicas_that_ask_at_once():
    a, b = ingresses(RequestCounts(), "ab")
    async with AsyncExitStack() as places:
        asking = (places.enter_async_context(each.place_for(TEAM)) for each in (a, b, a, b))
        results = await asyncio.gather(*asking, return_exceptions=True)
    assert [type(each) for each in results].count(KeyLimitReached) == 2


async def test_a_place_that_one_replica_gives_back_is_free_at_once_on_another():
    a, b = ingresses(RequestCounts(), "ab")
    reporting = asyncio.create_task(a.keep_reporting())
    async with a.place_for(TEAM), a.place_for(TEAM):
        with pytest.raises(KeyLimitReached):
            await b.place_for(TEAM).__aenter__()
    async with b.place_for(TEAM), b.place_for(TEAM):
        reporting.cancel()


async def test_a_report_that_was_overtaken_or_whose_replica_has_died_does_not_count(monkeypatch):
    shared = RequestCounts()
    await shared.exchange("a", 2, {"owner": 1})
    await shared.exchange("a", 1, {"owner": 5})
    assert await shared.exchange("b", 0, {"owner": 7}) == {"owner": 1}
    monkeypatch.setattr(request_counts, "_FORGET_AFTER_S", 0)
    assert await shared.exchange("b", 1, {}) == {}


@pytest.mark.parametrize(
    ("caller", "seen"),
    [
        (Identity("ann"), {"ann": 1, "(others)": 6, "": 8}),
        (Identity("#1"), {"#1": 4, "(others)": 3, "": 8}),
        (Identity("ann", is_admin=True), {"ann": 1, "bo": 2, "#1": 4, "": 8}),
    ],
)
def test_only_an_admin_sees_other_names_and_everyone_the_same_total(caller, seen):
    counts = {"ann": 1, "bo": 2, "#1": 4, "": 8}
    page = "\n".join(f'tokens{{application="easel",key="{key}"}} {value}' for key, value in counts.items())
    (family,) = Merged([f"# TYPE tokens gauge\n{page}"], "easel", caller).collect()
    assert {sample.labels["key"]: sample.value for sample in family.samples} == seen


@pytest.mark.parametrize("path", BODIES)
def test_each_way_to_name_a_user_reaches_the_job_as_a_digest(server, path):
    namings = [{}, {"user": "ann"}, {"safety_identifier": "ann", "user": "x"}, {"metadata": {"user_id": "ann"}}]
    for fields in (*namings, {"user": "bo"}):
        server.post(path, BODIES[path] | fields).raise_for_status()
    nobody, *anns, bo = (job.user for job in server.model.jobs)
    assert nobody == ""
    assert len(set(anns)) == 1
    assert len({nobody, anns[0], bo, "ann"}) == 4


@pytest.mark.parametrize("path", BODIES)
def test_flex_and_priority_reach_the_job(server, path):
    tiers = [{"service_tier": each} for each in ("auto", "priority", "Flex")]
    for fields in (*tiers, {"priority": -3}, {"priority": 7, "service_tier": "flex"}):
        server.post(path, BODIES[path] | fields).raise_for_status()
    assert [job.priority for job in server.model.jobs] == [0, 0, 1, -3, 7]


def test_a_response_names_the_tier_that_it_got(server):
    assert [server.respond(service_tier=each).service_tier for each in ("flex", "auto")] == ["flex", "default"]
