"""`api_keys_file`."""

import logging

import pytest

from serve_app.api import keys
from serve_app.api.keys_file import read_keys_file
from serve_app.errors import StartupError
from tests.support.manual import blocks
from tests.support.serving import eventually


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
    assert read_keys_file(str(file)) == {"ann": ["0123"], "Zoë Li": ["no", "1e3"], "gone": [], "left": [], "7": []}


def test_the_manuals_file(file):
    file.write_text(blocks("operations.md", "Keys", "yaml")[0])
    assert list(map(len, read_keys_file(str(file)).values())) == [1, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("sesame", "must map each name"),
        ("- sesame", "must map each name"),
        ("a: b\nann: [sesame", "line 2, is not valid YAML"),
        ("a: b\nann: {key: sesame}", "line 2, must map"),
        ("ann: ''", "line 1, must map"),
        ("ann: sesame\nann: other", "line 2, has a name twice"),
        ("ann: sesame\nbob: sesame", "line 2, gives one key to two names"),
        ('"a\\nb": sesame', "line break"),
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
    file.write_text("ann: [two]\nbob: other")
    eventually(lambda: status(server, "one") == 401)
    assert [status(server, key, stored) for key in ("two", "other")] == [200, 404]
    store_with(server, "two")
    assert len({job.cache_salt for job in server.model.jobs}) == 1


def test_what_an_unnamed_key_stored_outlives_that_key(start, file):
    stored = store_with(start(api_keys="one"), "one")
    file.write_text("ann: one\nbob: other")
    server = start(api_keys_file=str(file))
    owner = keys.Keys(server.service.settings).identify({"x-api-key": "one"}).owner
    eventually(lambda: server.run(server.service.store.link(owner, [])))  # though the key is never used again
    file.write_text("ann: two\nbob: other")
    later = start(api_keys_file=str(file))
    assert [status(later, key, stored) for key in ("one", "other", "two")] == [401, 404, 200]
    assert later.http.delete(stored, headers={"x-api-key": "two"}).is_success
    assert status(later, "two", stored) == 404


def test_a_broken_file_changes_nothing_and_an_empty_mapping_lets_nobody_in(start, file, caplog):
    file.write_text("ann: sesame")
    server = start(api_keys_file=str(file))
    with caplog.at_level(logging.INFO, "serve_app"):
        for damage, cause in ((lambda: file.write_text("ann: [sesame"), "not valid"), (file.unlink, "cannot be read")):
            damage()
            eventually(lambda cause=cause: cause in caplog.text)
            assert (status(server, "sesame"), status(server, "")) == (200, 401)
        eventually(lambda: "key=ann" in caplog.text)
    assert "sesame" not in caplog.text
    file.write_text("{}")
    eventually(lambda: status(server, "sesame") == 401)
    assert status(server, "") == 401
