"""`serve run serve_config.yaml`, with the official clients."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from serve_app.demo import lessons
from tests.support.cluster import serve_run
from tests.support.demo import CHAT_TOOLS, WEATHER, slowly, text_of
from tests.support.images import data_url, encoded, noise
from tests.support.manual import examples
from tests.support.serving import eventually


@pytest.fixture(scope="module")
def server():
    with serve_run(
        {"MODEL_ALIASES": "gemma", "EASEL_MODEL_OWNER": "us"}, model_owner="them", api_keys=["unused"]
    ) as server:
        server.child.wait_until_healthy(server.url)
        server.http.headers["x-api-key"] = "unused"
        yield server


def test_the_log_says_what_runs_and_why_and_holds_no_key_or_path(server):
    for words in ("Serving easel-demo, because no model was named and there is no GPU", "API keys are on"):
        assert words in server.child.log
    assert "model_aliases comes from MODEL_ALIASES" in server.child.log
    assert "model_owner comes from EASEL_MODEL_OWNER" in server.child.log
    assert [(model.id, model.owned_by) for model in server.openai.models.list()] == [
        ("easel-demo", "us"),
        ("gemma", "us"),
        ("easel-demo:causal", "us"),
    ]
    for line in (f"API: {server.url}/v1", f"Playground: {server.url}/playground", "View the dashboard at"):
        assert line in server.child.log
    assert "unused" not in server.child.log
    assert "demo/easel-demo" not in server.child.log


def test_a_streamed_answer_of_several_blocks(server):
    chunks = list(server.chat("How do you write?", stream=True, seed=0))
    assert text_of(chunks) == lessons.STORY
    assert sum(bool(chunk.choices[0].delta.content) for chunk in chunks) == chunks[-1].timings["blocks"] > 2


def test_the_manuals_examples(server, capsys):
    def here(start):
        return [
            each.replace("http://127.0.0.1:9999", server.url)
            for each in examples("sh|python")
            if each.startswith(start)
        ]

    outputs = [
        subprocess.run(
            f"{curl.strip()} -sf -H 'x-api-key: unused'", shell=True, capture_output=True, text=True, check=True
        ).stdout
        for curl in here("curl ")
        if server.url in curl  # tests/cluster runs the one for Ray's dashboard.
    ]
    assert "noise" in outputs[0]
    assert outputs[0].endswith("data: [DONE]\n\n")
    assert all(json.loads(each)["timings"]["prompt_n"] for each in outputs[1:])
    for code in here(("from openai", "from typesafe_sdk")):
        exec(code, {})
    forecast, decisions = capsys.readouterr().out.splitlines()
    assert forecast == "The forecast says: sunny, 18 C"
    assert "choice='rain'" in decisions


def test_a_tool_loop_over_stored_responses_and_over_messages(server):
    question = "What is the weather in Bergen?"
    tools = [{"type": "function", **WEATHER}]
    first = server.respond(question, tools=tools, temperature=0)
    output = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "rain"}
    assert server.respond([output], tools=tools, previous_response_id=first.id, temperature=0).output_text.endswith(
        "rain"
    )
    message = server.message(question, tools=[{"name": "get_weather", "input_schema": WEATHER["parameters"]}])
    assert message.content[0].input == {"city": "Bergen"}


def test_choices_that_wait_together_all_come_back(server):
    for _ in range(8):
        reply = server.chat("What is the weather in Oslo?", tools=CHAT_TOOLS, tool_choice="required", n=5, seed=0)
        cities = [json.loads(choice.message.tool_calls[0].function.arguments) for choice in reply.choices]
        assert cities == [{"city": "Oslo"}] * 5


def test_a_small_request_ends_before_any_of_sixteen_choices_has_a_block(server):
    options = {"stream_options": {"include_drafts": True}, "extra_body": slowly(256)}
    with server.chat("How do you write?", n=16, stream=True, **options) as stream, ThreadPoolExecutor(1) as pool:
        next(chunk for chunk in stream if hasattr(chunk, "draft"))
        small = pool.submit(server.chat, "Hello", seed=0)
        for chunk in stream:
            assert not chunk.choices[0].delta.content
            if small.done():
                break
    assert small.result().choices[0].message.content == lessons.GREETING
    eventually(lambda: "200 disconnected" in server.child.log)


def test_server_info_describes_the_replica(server):
    info = server.http.get("/server_info").json()
    assert info["device"] == "cpu"
    assert info["backends"]["attention"] == "torch"
    assert info["backends"]["graphs"] == 0
    assert info["cache"]["bytes"] > info["cache"]["pages"] > 0
    assert len(info["replicas"]) == 1
    assert "unused" not in json.dumps(info)


def test_an_image_crosses_the_handle(server):
    content = [{"type": "image_url", "image_url": {"url": data_url(encoded(noise(1)))}}]
    assert server.chat(messages=[{"role": "user", "content": content}], max_tokens=4).usage.prompt_tokens > 250


def test_one_id_in_the_header_and_in_the_log(server):
    response = server.post("/chat", {"messages": [{"role": "user", "content": "Repeat: secret"}]})
    (request_id,) = response.headers.get_list("x-request-id")
    assert response.headers["request-id"] == request_id
    eventually(lambda: f"id={request_id} POST /chat 200 ok" in server.child.log)
    assert sum(request_id in line for line in server.child.log.splitlines()) == 1
    assert "secret" not in server.child.log


def test_a_client_that_leaves_is_noticed(server):
    before = server.child.log.count("POST /v1/chat/completions 200 disconnected")
    at_once = {"include_drafts": True}  # Otherwise the first chunk waits for a whole block.
    with server.chat("How do you write?", stream=True, stream_options=at_once, extra_body=slowly(256)) as stream:
        next(stream)
    eventually(lambda: server.child.log.count("POST /v1/chat/completions 200 disconnected") > before)


def test_a_websocket_upgrade_gets_426(server):
    upgrade = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    response = server.http.get("/v1/responses", headers=upgrade | {"sec-websocket-key": "dGhlIHNhbXBsZSBub25jZQ=="})
    assert response.status_code == 426


def test_a_large_body_is_refused_through_the_proxy(server):
    assert server.http.post("/v1/messages", content=iter([b" " * 2**20] * 40)).status_code == 413
