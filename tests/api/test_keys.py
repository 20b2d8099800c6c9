"""`api_keys_file`."""

import asyncio
import logging
from contextlib import asynccontextmanager

import pytest

from deployments import ray_internals
from deployments.key_memory import ClusterKeyMemory, note_deployed_keys
from serve_app.api.auth import keys
from serve_app.api.auth.key_digests import read_file_keys
from serve_app.api.auth.keys_file import read_keys_file
from serve_app.errors import StartupError, Unauthorized
from serve_app.settings.schema import Settings
from serve_app.store.entries import NoStore
from tests.support.manual import blocks
from tests.support.serving import eventually

LONG = "sk-0123456789abcdefghijklmn"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "REREAD_S", 0.02)
    return tmp_path / "keys.yaml"


def status(server, key, path="/v1/models"):
    return server.http.get(path, headers={"x-api-key": key}).status_code


def store_with(server, key):
    return f"/v1/responses/{server.post('/v1/responses', {'input': 'Hi'}, headers={'x-api-key': key}).json()['id']}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(file, encoding):
    text = "# ours\r\n\r\nann: 0123\r\nZoë Li:\r\n  - no\r\n  - ' 1e3 '\r\ngone:\r\nleft: null\r\n7: []\r\n"
    file.write_bytes(text.encode(encoding))
    assert {name: entry.keys for name, entry in read_keys_file(str(file)).entries.items()} == {
        "ann": ["0123"],
        "Zoë Li": ["no", "1e3"],
        "gone": [],
        "left": [],
        "7": [],
    }


def test_the_manuals_file(file):
    file.write_text(blocks("operations.md", "Keys", "yaml")[0])
    assert [len(entry.keys) for entry in read_keys_file(str(file)).entries.values()] == [1, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("sesame", "must map each name"),
        ("- sesame", "must map each name"),
        ("a: b\nann: [sesame", "line 2, is not valid YAML"),
        ("a: b\nann: {key: sesame}", "line 2, has a field"),
        ("ann: ''", "line 1, must map"),
        ("ann: sesame\nann: other", "line 2, has a name twice"),
        ("ann: sesame\nbob: sesame", "line 2, gives one key to two names"),
        ('"a\\nb": sesame', "line break"),
        pytest.param("ann: " + "[" * 9999, "must map", id="deep"),
    ],
)
def test_a_mistake_names_its_line_and_no_key(file, text, cause):
    file.write_text(text)
    with pytest.raises(StartupError, match=cause) as raised:
        read_keys_file(str(file))
    assert "sesame" not in str(raised.value)


def test_a_name_keeps_its_responses_and_its_prefixes_through_a_rotation(start, file):
    file.write_text("ann: one\nbob: other")
    server = start(api_keys_file=str(file))
    stored = store_with(server, "one")
    file.write_text("ann: [two]\nbob: other\n")
    eventually(lambda: status(server, "one") == 401)
    assert status(server, "two", stored) == 200
    assert status(server, "other", stored) == 404
    store_with(server, "two")
    assert len({job.owner for job in server.model.jobs}) == 1


def test_what_an_unnamed_key_stored_outlives_that_key(start, file):
    stored = store_with(start(api_keys="one"), "one")
    file.write_text("ann: one\nbob: other")
    server = start(api_keys_file=str(file))
    owner = keys.Keys(server.service.settings).identify({"x-api-key": "one"}).owner
    eventually(lambda: server.run(server.service.store.link(owner, [])))  # though the key is never used again
    file.write_text("ann: two\nbob: other")
    later = start(api_keys_file=str(file))
    assert status(later, "one", stored) == 401
    assert status(later, "other", stored) == 404
    assert status(later, "two", stored) == 200
    assert later.http.delete(stored, headers={"x-api-key": "two"}).is_success
    assert status(later, "two", stored) == 404


def test_a_broken_file_changes_nothing_and_an_empty_mapping_lets_nobody_in(start, file, caplog):
    file.write_text("ann: sesame")
    server = start(api_keys_file=str(file))
    with caplog.at_level(logging.INFO, "serve_app"):
        for damage, cause in ((lambda: file.write_text("ann: [sesame"), "not valid"), (file.unlink, "cannot be read")):
            damage()
            eventually(lambda cause=cause: cause in caplog.text)
            assert status(server, "sesame") == 200
            assert status(server, "") == 401
        eventually(lambda: "key=ann" in caplog.text)
    assert "sesame" not in caplog.text
    file.write_text("{}")
    eventually(lambda: status(server, "sesame") == 401)
    assert status(server, "") == 401


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("whole", [f"zoë: other\r\nann: {LONG}\r\n", f"ann:\n  - one\n  - {LONG}\n", f"ann: [{LONG}]"])
def test_wherever_a_file_is_cut_no_new_key_comes_of_it(file, whole, encoding):
    file.write_bytes(whole.encode(encoding))
    last_good = read_file_keys(str(file), None)
    for end in range(len(whole.encode(encoding))):
        file.write_bytes(whole.encode(encoding)[:end])
        try:
            assert set(read_file_keys(str(file), last_good)) <= set(last_good)
        except StartupError as error:
            assert "sk-" not in str(error)


@pytest.mark.parametrize(
    "text",
    [
        "ann: new\n",
        "ann: 'new'",
        "ann: [new]",
        "ann: |\n new\n",
        "ann: sk-another-key-1",
        f"ann: {LONG}2",
        "bob: short\n",
    ],
)
def test_a_last_key_that_is_whole_is_taken(file, text):
    file.write_text(f"ann: {LONG}\nbob: short\n")
    last_good = read_file_keys(str(file), None)
    file.write_text(text)
    assert len(read_file_keys(str(file), last_good)) == 1


def test_a_cut_off_file_lets_in_only_the_old_keys(start, file, caplog):
    file.write_text(f"ann: {LONG}\n")
    server = start(api_keys_file=str(file))
    file.write_text("ann: sk-")
    eventually(lambda: "looks cut off" in caplog.text)
    assert status(server, "sk-") == 401
    assert status(server, LONG) == 200


def test_keys_are_still_revoked_after_an_unexpected_error(start, file, caplog, monkeypatch):
    def fail(*arguments):
        raise ValueError("sesame")

    file.write_text("ann: sesame\n")
    server = start(api_keys_file=str(file))
    with monkeypatch.context() as patch:
        patch.setattr("yaml.compose", fail)
        eventually(lambda: "ValueError" in caplog.text)
    file.write_text("{}")
    eventually(lambda: status(server, "sesame") == 401)
    assert "sesame" not in caplog.text


@pytest.fixture
def cluster_store(monkeypatch):
    stored = {}
    monkeypatch.setattr(ray_internals, "remember", stored.__setitem__)
    monkeypatch.setattr(ray_internals, "recall", stored.get)
    return stored


def ingress_keys(file, path_on_its_node=None):
    return keys.Keys(Settings(api_keys_file=str(path_on_its_node or file)), ClusterKeyMemory("easel", str(file)))


def admitted(checker, *candidates):
    def admits(key):
        try:
            return bool(checker.identify({"x-api-key": key}))
        except Unauthorized:
            return False

    return list(filter(admits, candidates))


@asynccontextmanager
async def following(*checkers):
    tasks = [asyncio.create_task(each.follow_file(NoStore())) for each in checkers]
    yield
    for task in tasks:
        task.cancel()


@pytest.mark.parametrize("broken", ["", "ann: [", "ann: sk-", f"ann: {LONG[:-1]}"])
async def test_an_ingress_that_starts_on_a_broken_file_has_the_last_good_keys(file, cluster_store, broken):
    file.write_text("ann: first\n")
    note_deployed_keys("easel", str(file), is_running=False)
    deployed = dict(cluster_store)
    async with following(ingress_keys(file)):
        file.write_text(f"ann: {LONG}\n")
        await asyncio.to_thread(eventually, lambda: cluster_store != deployed)
    file.write_text(broken)
    assert admitted(ingress_keys(file), "", "first", "sk-", LONG[:-1], LONG) == [LONG]
    assert "sk-" not in str(cluster_store)
    with pytest.raises(StartupError):
        note_deployed_keys("easel", str(file), is_running=True)


async def test_a_node_that_lacks_the_file_hears_of_a_revocation(file, cluster_store):
    file.write_text("ann: first\n")
    note_deployed_keys("easel", str(file), is_running=False)
    lacking = ingress_keys(file, file.with_name("absent"))
    async with following(ingress_keys(file), lacking):
        file.write_text("ann: second\n")
        await asyncio.to_thread(eventually, lambda: admitted(lacking, "first", "second") == ["second"])


def test_a_new_application_inherits_no_keys_and_none_starts_open(file, cluster_store):
    with pytest.raises(StartupError, match="cannot be read"):
        ingress_keys(file)
    for text in ("ann: first", "ann: second"):
        file.write_text(text)
        note_deployed_keys("easel", str(file), is_running=False)
    assert admitted(ingress_keys(file), "", "first", "second") == ["second"]
