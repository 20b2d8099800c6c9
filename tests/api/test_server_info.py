"""GET /server_info."""

from importlib.metadata import version

from serve_app.api.service import Engines

REPORT = {"versions": {"torch": "2.11.0+cu130"}, "device": "cuda", "cache": {"bytes": 9}, "backends": {"graphs": 45}}
REPORT |= {"tuning": {"source": "cache", "tiles": []}}


def test_it_gives_the_replicas_own_reports(server):
    before = server.http.get("/server_info").json()
    assert before["backends"] is None
    assert before["replicas"] == []
    assert before["versions"]["easel-serve"] == version("easel-serve")
    server.engines = Engines({"r1": REPORT}, REPORT)
    info = server.http.get("/server_info").json()
    assert info["device"] == "cuda"
    assert info["cache"] == {"bytes": 9}
    assert info["backends"] == {"graphs": 45}
    assert info["tuning"] == REPORT["tuning"]
    assert info["versions"]["torch"] == "2.11.0+cu130"
    assert info["versions"]["ray"] == before["versions"]["ray"]
    assert info["replicas"] == [{"id": "r1", **REPORT}]
    assert not server.model.jobs


def test_it_needs_a_key_and_shows_no_secret(start):
    secrets = {"api_keys": ["secret-1"], "search_url": "http://me:secret-2@127.0.0.1:9", "config_dir": "/secret-3/mine"}
    server = start(**secrets, max_batch_size=3, kernels="torch")
    assert server.http.get("/server_info").status_code == 401
    response = server.http.get("/server_info", headers={"x-api-key": "secret-1"})
    assert "secret" not in response.text
    expected = {"api_keys": "(hidden)", "store": None, "config_dir": "mine", "max_batch_size": 3, "kernels": "torch"}
    assert expected.items() <= response.json()["settings"].items()


def test_the_jobs_of_one_request_share_an_id_whatever_id_the_client_sends(server):
    for _ in range(2):
        server.model.say("a<turn|>")
        server.post("/v1/completions", {"prompt": ["x", "y"], "n": 2}, headers={"x-request-id": "same"})
    ids = [job.request_id for job in server.model.jobs]
    assert ids == [ids[0]] * 4 + [ids[4]] * 4
    assert ids[0] != ids[4]
