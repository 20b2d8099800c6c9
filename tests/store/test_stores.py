import asyncio
import json
import re
import sqlite3
import zlib
from contextlib import closing

import pytest
from redis import Redis

from serve_app.errors import InvalidRequest, Unavailable
from serve_app.store.entries import Retention, StoredRecord
from serve_app.store.redis import RedisStore
from serve_app.store.sqlite import SqliteStore
from tests.support.cases import FOLDER
from tests.support.images import data_url, encoded, noise
from tests.support.scripts import ScriptedBackend
from tests.support.serving import serving


async def held(store, owner, ids):
    return "".join([id for id in ids if await store.get(owner, id)])


async def test_records_are_shared_found_by_alias_and_deleted(open_store):
    one = open_store()
    other = open_store()
    record = StoredRecord("é", b"\x00\xff", {"x": b"\x00", "y": b"2"})
    await one.put("ann", record, ["first", "second"])
    assert await other.get("ann", "é") == record
    assert await other.find("ann", "second") == record
    assert await other.get("bob", "é") is None
    assert await other.find("bob", "first") is None
    assert await other.get("ann", "first") is None
    assert [await other.delete(owner, "é") for owner in ("bob", "ann", "ann")] == [False, True, False]
    assert await one.get("ann", "é") is None
    assert await one.find("ann", "first") is None


async def test_a_record_expires_and_leaves_a_shared_blob_to_one_that_lasts(open_store):
    brief = open_store(seconds=0.05)
    lasting = open_store()
    blobs = {"x": bytes(400)}
    for store, id in ((brief, "a"), (lasting, "b"), (brief, "c")):
        await store.put("", StoredRecord(id, bytes(100), blobs))
    await asyncio.sleep(0.1)
    assert await brief.get("", "a") is None
    assert await brief.delete("", "c") is False
    await lasting.put("", StoredRecord("d", bytes(450)))  # It fits only in the room that they have left.
    assert (await lasting.get("", "b")).blobs == blobs


async def test_the_oldest_make_room_and_what_is_gone_takes_none(open_store):
    store = open_store(size=350)
    for id in "dcbba":
        await store.put("", StoredRecord(id, bytes(100)))
    await store.delete("", "b")
    await store.put("", StoredRecord("e", bytes(100)))
    with pytest.raises(InvalidRequest, match="store_max_mb"):
        await store.put("", StoredRecord("f", bytes(400)))
    assert await held(store, "", "dcbaef") == "cae"


async def test_a_blob_counts_once_and_goes_with_its_last_record(open_store):
    store = open_store()
    blobs = {"photo": bytes(800)}
    for id in "abcdef":
        await store.put("", StoredRecord(id, b"1", blobs))
    for id in "abcde":
        assert await store.delete("", id)
    assert (await store.get("", "f")).blobs == blobs
    await store.put("", StoredRecord("g", bytes(500)))
    await store.put("", StoredRecord("h", bytes(490)))
    assert await held(store, "", "fgh") == "gh"


async def test_the_owner_who_holds_most_makes_room(open_store):
    store = open_store()
    for owner, ids in (("ann", "ab"), ("bob", "cdefghijklmn"), ("ann", "op")):
        for id in ids:
            await store.put(owner, StoredRecord(id, bytes(99)))
    assert await held(store, "ann", "abop") == "abop"
    assert await held(store, "bob", "cdefghijklmn") == "ijklmn"
    with pytest.raises(InvalidRequest, match="its share"):
        await store.put("bob", StoredRecord("q", bytes(700)))
    assert await held(store, "ann", "abop") == "abop"
    assert await held(store, "bob", "ijklmnq") == "ijklmn"


async def test_links_are_kept(open_store):
    await open_store().link("ann", ["one"])
    assert sorted(await open_store().link("ann", ["two", "two"])) == ["one", "two"]
    assert await open_store().link("bob", []) == []


async def test_redis_that_goes_down_is_unavailable(redis):
    store = RedisStore(redis[0], Retention(60, 1000))
    await store.put("", StoredRecord("a", b"1"))
    redis[1].kill()
    redis[1].wait()
    with pytest.raises(Unavailable):
        await store.get("", "a")


@pytest.fixture(params=["sqlite", "redis"])
def format_1(request, tmp_path):
    """The released sample, in each store as that release laid it out. Gives its rows, and a way to open it."""
    with closing(sqlite3.connect(tmp_path / "old.db")) as database:
        database.executescript((FOLDER / "responses-v1.sql").read_text())
        rows = dict(database.execute("SELECT key, value FROM entries"))
    if request.param == "sqlite":
        return rows, lambda size: SqliteStore(str(tmp_path / "old.db"), Retention(60, size))
    url, _ = request.getfixturevalue("redis")
    with Redis.from_url(url) as old:
        for key, value in rows.items():
            old.set(f"easel:{key}", value, px=10**7)
            old.zadd("easel:ledger:queue", {key: 1})
            old.hset("easel:ledger:sizes", key, len(key) + len(value))
            old.incrby("easel:ledger:total", len(key) + len(value))
    return rows, lambda size: RedisStore(url, Retention(60, size))


def test_format_1_opens_whole_and_its_conversations_go_on(format_1, tiny_folder, vocabulary, tmp_path):
    rows, open_store = format_1
    (sample,) = (json.loads(zlib.decompress(value)) for key, value in rows.items() if ":response:" in key)
    path = f"/v1/responses/{sample['response']['id']}"
    with serving(tiny_folder, ScriptedBackend(vocabulary), tmp_path, open_store(2**20)) as server:
        later = server.respond("More", previous_response_id=sample["response"]["id"])
        assert server.http.get(path).json() == sample["response"]
        assert server.http.get(f"{path}/input_items?order=asc").json()["data"] == sample["input"]
        for key in (key for key in rows if ":item:" in key):
            assert server.respond([{"id": key.rpartition(":")[2]}], store=False).status == "completed"
        assert server.http.delete(path).is_success
        server.respond("Again", previous_response_id=later.id)
        assert "Hi<turn|>\n<|turn>model\nChecking." in server.model.prompt


async def test_what_format_1_held_counts_towards_the_cap(format_1):
    rows, open_store = format_1
    (id,), (alias, *_) = ([key.split(":")[2] for key in rows if f":{kind}:" in key] for kind in ("response", "item"))
    store = open_store(2000)
    await store.put("", StoredRecord("small", bytes(100)))
    assert (await store.find("", alias)).id == id
    await store.put("", StoredRecord("large", bytes(1000)))
    assert await store.get("", id) is None
    assert await store.find("", alias) is None
    assert await store.get("", "small")


async def test_redis_is_migrated_once_and_not_before_every_write(redis):
    store = RedisStore(redis[0], Retention(60, 1000))
    for id in "abc":
        await store.put("ann", StoredRecord(id, b"1"))
        await store.delete("ann", id)
    with Redis.from_url(redis[0], protocol=2) as client:
        assert client.info("commandstats")["cmdstat_zpopmin"]["calls"] == 1  # Only the migration uses this command.


async def test_a_restarted_server_reads_what_redis_holds_in_format_2(redis):
    record = StoredRecord("a", b"1", {"digest": b"blob"})
    await RedisStore(redis[0], Retention(60, 1000)).put("ann", record, ["alias"])
    restarted = RedisStore(redis[0], Retention(60, 1000))
    await restarted.put("ann", StoredRecord("b", b"2"))
    assert await restarted.find("ann", "alias") == record


def test_the_sample_of_format_2_opens(tiny_folder, vocabulary, tmp_path):
    with closing(sqlite3.connect(tmp_path / "responses.db")) as database:
        database.executescript((FOLDER / "responses-v2.sql").read_text())
        _, last = (id for (id,) in database.execute("SELECT id FROM records ORDER BY number"))
    with serving(tiny_folder, ScriptedBackend(vocabulary), tmp_path) as server:
        assert server.openai.responses.retrieve(last).output_text == "Two."
        server.respond("Third", previous_response_id=last)
        assert re.findall(r"\n(\w+)\.?<turn", server.model.prompt) == ["First", "One", "Second", "Two", "Third"]


def test_a_photo_is_stored_once_however_many_turns_follow(open_store, tiny_folder, vocabulary, tmp_path):
    url = data_url(encoded(noise(1)))
    photo = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
    store = open_store(size=len(url) + 30_000)
    with serving(tiny_folder, ScriptedBackend(vocabulary), tmp_path, store) as server:
        first = latest = server.respond([photo])
        for _ in range(6):
            latest = server.respond("And?", previous_response_id=latest.id)
            server.respond([photo, {"role": "user", "content": "Sent whole"}])
        assert server.openai.responses.retrieve(first.id) == first
        server.openai.responses.delete(first.id)
        assert url in server.http.get(f"/v1/responses/{latest.id}/input_items").text


def test_two_ingresses_share_responses_through_redis(redis, tiny_folder, vocabulary, tmp_path):
    def ingress():
        return serving(tiny_folder, ScriptedBackend(vocabulary), tmp_path, RedisStore(redis[0], Retention(60, 2**20)))

    with ingress() as one, ingress() as other:
        other.respond("Second", previous_response_id=one.respond("First").id)
        assert "First<turn|>\n<|turn>model\nFine." in other.model.prompt
