import gc
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from serve_app import LLM, RequestFailed
from serve_app.demo import lessons
from serve_app.errors import StartupError
from tests.support.demo import CHAT_TOOLS, slowly
from tests.support.manual import examples
from tests.support.ranks import followers_under
from tests.support.serving import engine_backend, eventually, serving

WORDS = ["red", "green", "blue", "tide", "lamp", "rope", "gull", "pier", "crew", "wind", "sail", "moon"]
RAW = "<|turn>user\nHello<turn|>\n<|turn>model\n"


def engine_of(llm):
    return llm._app._engine


def test_importing_the_package_loads_nothing_and_the_api_no_ray():
    code = "import sys, serve_app; assert not {'torch', 'pydantic'} & set(sys.modules)"
    code += "; serve_app.LLM; assert 'ray' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_reply_is_the_servers(llm, demo_engine, tmp_path):
    fields = {"seed": 3, "enable_thinking": True, "n": 2, "max_tokens": 90}
    reply = llm.chat([{"role": "user", "content": "How do you write?"}], **fields)
    with serving("easel-demo", engine_backend(demo_engine), tmp_path) as server:
        served = server.chat("How do you write?", extra_body=fields)
    theirs = [(each.message.content, each.message.reasoning, each.finish_reason) for each in served.choices]
    assert [(each.text, each.reasoning, each.finish_reason) for each in reply.choices] == theirs
    first = served.choices[0]
    assert reply.text == first.message.content
    assert reply.reasoning == first.message.reasoning
    assert reply.finish_reason == first.finish_reason
    assert reply.usage.total_tokens == served.usage.total_tokens
    assert reply.timings["steps"] == served.timings["steps"]


def test_a_list_keeps_its_order_fills_the_batch_and_shows_progress(llm, monkeypatch, capsys):
    sizes = []
    monkeypatch.setattr(engine_of(llm), "_observe", lambda load: sizes.append(load.running + load.waiting))
    prompts = np.array([f"Repeat: {word}" for word in WORDS])
    assert [each.text for each in llm.chat(prompts, temperature=0, **slowly(12))] == WORDS
    assert 4 < max(sizes) <= 8
    assert "12/12" in capsys.readouterr().err
    assert llm.chat([]) == []
    assert len(llm.chat(["Hello"], progress=False)) == 1
    assert capsys.readouterr().err.count("1/1") == 0


def test_a_tool_loop(llm):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    first = llm.chat(messages, tools=CHAT_TOOLS, temperature=0)
    (call,) = first.tool_calls
    assert call.name == "get_weather"
    assert call.arguments == {"city": "Oslo"}
    assert first.finish_reason == "tool_calls"
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    assert llm.chat(messages, tools=CHAT_TOOLS, temperature=0).text.endswith("rain")


def test_raw_prompts_as_text_and_as_tokens(llm):
    one = llm.generate(RAW, temperature=0, max_tokens=99)
    assert one.text == lessons.GREETING
    assert one.finish_reason == "stop"
    assert [each.usage.prompt_tokens for each in llm.generate([[30, 31], RAW])] == [2, one.usage.prompt_tokens]
    assert llm.generate(np.array([30, 31, 32]), max_tokens=1).usage.prompt_tokens == 3
    (reply,) = llm.generate([{"prompt": list(np.array([30, 31])), "seed": np.int64(1)}], max_tokens=1, progress=False)
    assert reply.usage.prompt_tokens == 2
    assert llm.generate([30, 31], echo=True, max_tokens=0, logprobs=0, return_token_ids=True).logprobs == []


def test_a_stream_has_drafts_if_asked_and_leaving_it_stops_the_work(llm):
    chunks = list(llm.stream("How do you write?", drafts=True, seed=0))
    assert "".join(chunk.text for chunk in chunks) == lessons.STORY
    assert sum(chunk.draft is not None for chunk in chunks) >= chunks[-1].timings["blocks"] > 1
    assert chunks[-1].usage.completion_tokens > 0
    assert not any(chunk.draft for chunk in llm.stream("Hello"))
    for _ in llm.stream("Hello", drafts=True, ignore_eos=True, max_tokens=9999, **slowly(256)):
        break
    eventually(lambda: not engine_of(llm).core.busy)


async def test_it_works_in_a_running_event_loop_and_from_several_threads(llm):
    assert (
        llm.chat("Hello", seed=0).text == "".join(each.text for each in llm.stream("Hello", seed=0)) == lessons.GREETING
    )
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda word: llm.chat(f"Repeat: {word}", temperature=0).text, WORDS)) == WORDS


def test_a_failure_names_its_cause_and_loses_no_other_reply(llm):
    for ask in (llm.chat, lambda *given, **fields: list(llm.stream(*given, **fields))):
        with pytest.raises(RequestFailed, match="temperature"):
            ask("Hello", temperature=9)
    with pytest.raises(RequestFailed, match=r"1 of 3 requests failed, first the one at index 1: messages") as raised:
        llm.chat(["Repeat: red", [{"role": "robot"}], "Repeat: blue"], temperature=0)
    assert [each and each.text for each in raised.value.replies] == ["red", None, "blue"]
    with pytest.raises(ValueError, match=r"LLM\.stream"):
        llm.chat("Hello", stream=True)


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("./absent", {}, "not a folder"),
        ("easel-demo", {"max_batch": 2}, "max_batch_size"),
        ("easel-demo", {"api_keys": "k"}, "of the server"),
    ],
)
def test_a_wrong_setting_is_named(model, settings, cause):
    with pytest.raises(StartupError, match=cause):
        LLM(model, **settings)


def test_closing_frees_the_weights_the_cache_and_the_threads():
    before = set(threading.enumerate())
    llm = LLM("easel-demo", kv_cache_gb=0.01, served_model_name="mine")
    reply = llm.chat("Hello", logprobs=True)
    assert reply.response["model"] == "mine"
    assert bool(reply.response["choices"][0]["logprobs"]["content"])
    core = engine_of(llm).core
    held = [weakref.ref(core.model.weights.embedding), *map(weakref.ref, core.runner.cache.memory.values())]
    del core
    gc.disable()
    try:
        llm.close()
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()
    eventually(lambda: set(threading.enumerate()) <= before)
    with pytest.raises(ValueError, match="closed"):
        llm.chat("Hello")


def test_a_stuck_step_fails_its_request_and_a_dropped_llm_frees_itself(caplog):
    llm = LLM("easel-demo", kv_cache_gb=0.01, stall_timeout_s=0.2)
    release = threading.Event()
    weights = weakref.ref(engine_of(llm).core.model.weights.embedding)
    engine_of(llm).core.step = lambda: release.wait(60)
    with pytest.raises(RequestFailed, match="stuck"):
        llm.chat("Hello")
    release.set()
    assert "Ignoring" not in caplog.text
    del llm
    eventually(lambda: gc.collect() is None or weights() is None)


def test_the_manuals_examples(capsys):
    for code in examples("python"):
        if code.startswith("from serve_app"):
            exec(code, {})
    printed = capsys.readouterr().out
    assert printed.startswith(lessons.GREETING)
    assert "['Oslo', 'Lisbon', 'Cork']" in printed


def test_the_processs_switches_come_back_when_the_last_llm_closes():
    code = """
import sys, torch
from serve_app import LLM
def switches(): return sys.getswitchinterval(), torch.backends.cuda.cudnn_sdp_enabled()
before = switches()
first, second = LLM("easel-demo", kv_cache_gb=0.05), LLM("easel-demo", kv_cache_gb=0.05)
during = switches()
first.close()
assert switches() == during != before
second.close()
assert switches() == before
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_chat_template_that_differs_gets_the_servers_warning(tiny_folder, tmp_path, caplog):
    folder = shutil.copytree(tiny_folder, tmp_path / "tuned")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    LLM(folder, kv_cache_gb=0.05).close()
    assert "template" in caplog.text


def test_a_stream_reads_lines_that_come_in_pieces(llm):
    assert list(llm.stream("Hello " * 200, prompt_logprobs=20, max_tokens=2))[-1].usage


def test_two_ranks_answer_as_one_does_and_end_with_it(llm):
    fields = {"seed": 3, "logprobs": True, "return_token_ids": True}
    with LLM("easel-demo", tensor_parallel_size=2, kv_cache_gb=0.1) as split:
        (follower,) = followers_under()
        reply = split.chat("Paint me a picture", **fields)
    assert not follower.is_running()
    assert reply.logprobs == pytest.approx(llm.chat("Paint me a picture", **fields).logprobs, abs=0.01)
