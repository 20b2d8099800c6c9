"""A Redis that evicts, that is full, or that Easel cannot use."""

import random
from itertools import combinations

import pytest
from redis import Redis

from serve_app.errors import Unavailable
from serve_app.store.entries import Retention, StoredRecord
from serve_app.store.redis import RedisStore
from serve_app.tools.local_server import free_port
from tests.support.scripts import ScriptedBackend
from tests.support.serving import serving

LEDGER = [f"easel:ann:ledger:{name}" for name in ("records", "queue", "uses", "sizes")] + ["easel:ledger:owners"]
CHUNK = 100_000


@pytest.fixture
def client(redis):
    with Redis.from_url(redis[0], protocol=2) as client:
        yield client


def test_a_response_is_whole_or_gone_whichever_key_is_evicted(redis, client, tiny_folder, vocabulary, tmp_path):
    store = RedisStore(redis[0], Retention(600, 2**20))
    with serving(tiny_folder, ScriptedBackend(vocabulary), tmp_path, store) as server:
        stored = server.respond("First")
        outcomes = set()
        for key in client.keys("*"):
            saved = client.dump(key)
            client.delete(key)
            read = server.http.get(f"/v1/responses/{stored.id}")
            continued = server.post(
                "/v1/responses", {"input": "And?", "previous_response_id": stored.id, "store": False}
            )
            named = server.post("/v1/responses", {"input": [{"id": stored.output[0].id}], "store": False})
            outcomes.add((read.status_code, continued.status_code, named.status_code))
            client.restore(key, 0, saved)
    assert outcomes == {(200, 200, 200), (200, 200, 400), (404, 400, 400)}


async def test_a_ledger_is_mended_whichever_of_its_keys_are_evicted(redis, client):
    store = RedisStore(redis[0], Retention(600, 1000))
    shared = {"x": bytes(300)}
    for evicted in (keys for count in range(1, len(LEDGER) + 1) for keys in combinations(LEDGER, count)):
        client.flushall()
        for id in "ab":
            await store.put("ann", StoredRecord(id, bytes(200), shared))
        client.delete(*evicted)
        await store.delete("ann", "a")
        if LEDGER[0] not in evicted:
            assert (await store.get("ann", "b")).blobs == shared, evicted
            assert client.zscore(LEDGER[-1], "ann") == 502, evicted
        for id in "cd":  # They fit only if nothing that has gone still counts.
            await store.put("ann", StoredRecord(id, bytes(490)))
        assert [await store.delete("ann", id) for id in "cd"] == [True, True], evicted
        assert not client.keys("*:ledger:*"), evicted


async def fill(store, client):
    """Returns Redis's limit."""
    limit = client.info()["used_memory"] + 20 * CHUNK
    client.config_set("maxmemory", limit)
    with pytest.raises(Unavailable, match="Redis has reached its maxmemory"):
        for number in range(100):
            await store.put(
                "ann", StoredRecord(str(number), b"1", {str(number): random.Random(number).randbytes(CHUNK)})
            )
    return limit


async def test_a_full_redis_takes_no_more_and_still_reads_and_deletes(redis, client):
    store = RedisStore(redis[0], Retention(600, 2**30))
    limit = await fill(store, client)
    assert client.info()["used_memory"] < limit + 5 * CHUNK
    client.config_set("maxmemory", limit // 2)
    assert await store.link("ann", ["one"]) == ["one"]
    assert (await store.get("ann", "0")).value == b"1"
    assert await store.delete("ann", "0")
    assert not client.exists("easel:ann:blob:0")


async def test_a_lower_cap_frees_a_full_redis(redis, client):
    client.config_set("maxmemory", await fill(RedisStore(redis[0], Retention(600, 2**30)), client) - 5 * CHUNK)
    smaller = RedisStore(redis[0], Retention(600, 3 * CHUNK))
    await smaller.put("ann", StoredRecord("new", b"2"))
    assert (await smaller.get("ann", "new")).value == b"2"


@pytest.mark.parametrize("database", ["", "/1"])
async def test_redis_cluster_is_named(start_redis, database):
    url, _ = start_redis("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    store = RedisStore(url + database, Retention(60, 1000))
    for operation in (store.put("", StoredRecord("a", b"1")), store.get("", "a")):
        with pytest.raises(Unavailable, match="cannot use Redis Cluster"):
            await operation


async def test_the_lowest_version_is_named(start_redis, monkeypatch):
    async def info(self):
        return {"redis_version": "4.0.14"}

    url, _ = start_redis("--rename-command", "ZPOPMIN", "")  # which came with version 5
    monkeypatch.setattr("redis.asyncio.Redis.info", info)
    with pytest.raises(Unavailable, match=r"needs Redis 5 or later, and this is 4\.0\.14"):
        await RedisStore(url, Retention(60, 1000)).put("", StoredRecord("a", b"1"))
