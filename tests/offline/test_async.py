"""`LLM` inside an event loop, and lists whose requests have fields of their own."""

import asyncio

import numpy as np
import pytest

from serve_app import LLM, RequestFailed
from tests.support.demo import slowly
from tests.support.serving import eventually

ENDLESS = {"ignore_eos": True, "max_tokens": 9999, **slowly(256)}
RAW = "<|turn>user\nRepeat: blue<turn|>\n<|turn>model\n"


async def test_each_gives_what_its_blocking_twin_gives(llm):
    fields = {"seed": 2, "max_tokens": 60}
    expected = llm.chat("Paint me a picture", **fields).text
    assert (await llm.achat("Paint me a picture", **fields)).text == expected
    assert "".join([chunk.text async for chunk in llm.astream("Paint me a picture", **fields)]) == expected
    assert [each.text for each in await llm.agenerate([RAW], **fields)] == [llm.generate(RAW, **fields).text]


async def consume(chunks):
    return [chunk async for chunk in chunks]


@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.achat(["Hello"] * 20, **ENDLESS),
        lambda llm: llm.agenerate(RAW, **ENDLESS),
        lambda llm: consume(llm.astream("Hello", **ENDLESS)),
    ],
    ids=["achat", "agenerate", "astream"],
)
async def test_the_loop_goes_on_meanwhile_and_cancelling_stops_the_work(llm, call):
    core = llm._app._engine.core
    task = asyncio.create_task(call(llm))
    await asyncio.to_thread(eventually, lambda: core.busy)
    assert not task.done()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.to_thread(eventually, lambda: not core.busy, 20)
    assert (await llm.achat("Repeat: blue", temperature=0)).text == "blue"


async def test_a_failure_is_the_servers(llm):
    for call in (llm.achat("Hi", temperature=9), consume(llm.astream("Hi", temperature=9))):
        with pytest.raises(RequestFailed, match="temperature"):
            await call


async def test_closing_fails_a_call_and_does_not_cancel_its_caller():
    llm = LLM("easel-demo", kv_cache_gb=0.1)
    core = llm._app._engine.core
    task = asyncio.create_task(llm.achat("Hello", **ENDLESS))
    await asyncio.to_thread(eventually, lambda: core.busy)
    await asyncio.to_thread(llm.close)
    with pytest.raises(ValueError, match="closed"):
        await task


def test_a_requests_own_fields_win_over_those_of_the_call(llm):
    hello = [{"role": "user", "content": "Hello"}]
    requests = [{"messages": "Hello", "max_tokens": 2}, hello, {"messages": hello, "n": 2}]
    replies = llm.chat(requests, max_tokens=4, progress=False)
    assert [reply.usage.completion_tokens for reply in replies] == [2, 4, 8]
    prompts = [{"prompt": np.array([2, 40]), "max_tokens": 1}, RAW]
    replies = llm.generate(prompts, max_tokens=3, ignore_eos=True, progress=False)
    assert [reply.usage.completion_tokens for reply in replies] == [1, 3]


def test_token_ids_come_with_one_log_probability_each(llm):
    fields = {"return_token_ids": True, "seed": 0}
    chat = llm.chat("Repeat: blue", logprobs=True, **fields)
    raw = llm.generate(chat.prompt_token_ids, logprobs=0, **fields)
    chunks = list(llm.stream("Repeat: blue", logprobs=True, **fields))
    assert len(chat.token_ids) == len(chat.logprobs) == chat.usage.completion_tokens
    assert raw.prompt_token_ids == chat.prompt_token_ids
    assert raw.token_ids == chat.token_ids
    assert raw.logprobs == pytest.approx(chat.logprobs, abs=1e-3)
    assert [token for chunk in chunks for token in chunk.token_ids] == chat.token_ids
