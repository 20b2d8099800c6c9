import asyncio
import shutil

import pytest

from serve_app.errors import InvalidRequest, Unavailable
from serve_app.store.entries import Retention
from serve_app.store.redis import RedisStore
from serve_app.store.sqlite import SqliteStore
from serve_app.tools.local_server import free_port, running
from tests.support.scripts import ScriptedBackend
from tests.support.serving import eventually, serving


@pytest.fixture
def redis(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    port = free_port()
    with running(
        [shutil.which("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""], {}, tmp_path
    ) as child:
        eventually(lambda: "Ready to accept" in child.log)
        yield f"redis://127.0.0.1:{port}", child.process


@pytest.fixture(params=["sqlite", "redis"])
def open_store(request, tmp_path):
    if request.param == "sqlite":
        return lambda seconds=60, size=1000: SqliteStore(str(tmp_path / "new/store.db"), Retention(seconds, size))
    url, _ = request.getfixturevalue("redis")
    return lambda seconds=60, size=1000: RedisStore(url, Retention(seconds, size))


async def test_entries_are_shared_replaced_and_deleted(open_store):
    one, other = open_store(), open_store()
    await one.put({"a": b"\x00\xff", "é": b"2"})
    await one.put({"é": b"3"})
    assert [await other.get(key) for key in "aéz"] == [b"\x00\xff", b"3", None]
    assert [await other.delete("a"), await one.delete("a"), await one.get("a")] == [True, False, None]


async def test_entries_expire(open_store):
    store = open_store(seconds=0.05)
    await store.put({"a": b"1"})
    await asyncio.sleep(0.1)
    assert (await store.get("a"), await store.delete("a")) == (None, False)


async def test_the_oldest_make_room_and_what_is_gone_takes_none(open_store):
    store = open_store(size=350)
    for key in "dcbba":
        await store.put({key: bytes(100)})
    await store.delete("b")
    await store.put({"e": bytes(100)})
    assert [await store.get(key) is not None for key in "dcbae"] == [False, True, False, True, True]
    with pytest.raises(InvalidRequest, match="store_max_mb"):
        await store.put({"f": bytes(400)})
    assert await store.get("c")


async def test_redis_that_goes_down_is_unavailable(redis):
    store = RedisStore(redis[0], Retention(60, 1000))
    await store.put({"a": b"1"})
    redis[1].kill()
    redis[1].wait()
    with pytest.raises(Unavailable):
        await store.get("a")


def test_two_ingresses_share_responses_through_redis(redis, tiny_folder, vocabulary, tmp_path):
    def ingress():
        return serving(tiny_folder, ScriptedBackend(vocabulary), tmp_path, RedisStore(redis[0], Retention(60, 2**20)))

    with ingress() as one, ingress() as other:
        other.respond("Second", previous_response_id=one.respond("First").id)
        assert "First<turn|>\n<|turn>model\nFine." in other.model.prompt
