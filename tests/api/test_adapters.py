"""A request's `model` chooses an adapter, in every protocol."""

import pytest

from tests.support.serving import frames

MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": MESSAGES, "n": 2},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 9},
    "/v1/responses": {"input": "Hi"},
}


@pytest.fixture
def server(start):
    return start(adapters={"SQL": "ann/sql-lora@v2", "team/poems": "ann/poems"}, model_aliases="gpt-*,opus[1m]")


@pytest.mark.parametrize("path", BODIES)
def test_the_job_gets_the_adapter_and_the_reply_names_it(server, path):
    for model, adapter in [("SQL", "SQL"), ("sql", "SQL"), ("team/poems", "team/poems"), ("gpt-5", None), (None, None)]:
        server.model.jobs.clear()
        body = BODIES[path] | {"model": model}
        whole = server.post(path, body).json()
        first = frames(server.post(path, body | {"stream": True}))[0]
        assert {job.adapter for job in server.model.jobs} == {adapter}
        opening = first.get("message") or first.get("response") or first
        assert whole["model"] == (adapter or "gemma")
        assert opening["model"] == whole["model"]


@pytest.mark.parametrize("path", [*BODIES, "/v1/systemone"])
@pytest.mark.parametrize("model", ["sqll", "sqll:causal", "sql:latest", "my-gpt-5", "opus1"])
def test_a_name_that_is_not_known_gets_the_list_of_names(server, path, model):
    body = BODIES.get(path, {"state": "a", "questions": {"q": {"type": "noul"}}})
    for stream in (False, True):
        reply = server.post(path, body | {"model": model, "stream": stream})
        assert reply.status_code == 404
        assert "SQL, team/poems, gpt-*" in reply.text
    assert not server.model.jobs


@pytest.mark.parametrize("model", ["Gemma", "gemma:causal", "GPT-5.1-codex", "gpt-5:diffusion", "opus[1m]"])
def test_its_own_name_and_its_aliases_get_the_base_model(server, model):
    assert server.post("/chat", {"messages": MESSAGES, "model": model}).status_code == 200
    assert server.model.jobs[0].adapter is None
    assert server.openai.models.retrieve(model).parent is None


def test_a_pattern_is_not_listed(server):
    assert "gpt-*" not in [model.id for model in server.openai.models.list()]


@pytest.mark.parametrize(
    ("tags", "status"),
    [
        (["casual", "causl", "Causual", "caus", "difusion", "diffuse", "diff", "causal:latest"], 404),
        (["latest", "26b", "q4_k_m", "free", "cloud", "default", "instruct", "local", "it", "fast", "vision"], 200),
    ],
)
def test_without_adapters_only_a_near_miss_of_a_decoding_is_refused(start, tags, status):
    server = start()
    found = {tag: server.post("/chat", {"messages": MESSAGES, "model": f"any:{tag}"}).status_code for tag in tags}
    assert found == dict.fromkeys(tags, status)


def test_they_are_listed_with_their_parent(server):
    parents = {model.id: model.parent for model in server.openai.models.list()}
    assert parents["gemma"] is None
    assert parents["SQL"] == "gemma"
    assert parents["team/poems"] == "gemma"
    assert [model.id for model in server.anthropic.models.list()] == list(parents)
    assert server.openai.models.retrieve("team/poems").parent == "gemma"


def test_server_info_shows_no_adapters_path(start, tmp_path):
    (folder := tmp_path / "secret" / "run-7").mkdir(parents=True)
    info = start(adapters={"sql": str(folder)}).http.get("/server_info")
    assert info.json()["settings"]["adapters"] == {"sql": "run-7"}
    assert "secret" not in info.text


def test_a_decision_takes_an_adapter_too(server):
    reply = server.post("/v1/systemone", {"model": "sql", "state": "a", "questions": {"q": {"type": "noul"}}}).json()
    assert server.model.jobs[0].adapter == "SQL"
    assert reply["model"] == "SQL"
