"""`LLM.load_adapter` and its kin."""

import asyncio
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from serve_app import LLM, RequestFailed
from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.engine.loading.loader import load_reference
from serve_app.engine.options import EngineOptions
from serve_app.errors import StartupError
from tests.support import adapters
from tests.support.adapters import factors
from tests.support.driving import prompt_of
from tests.support.manual import blocks
from tests.support.serving import eventually

FIELDS = {"decoding": "causal", "temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}


@pytest.fixture
def llm(tiny_folder):
    with LLM(tiny_folder, max_adapters=1, max_adapter_rank=4, kv_cache_gb=0.1, model_aliases=["base"]) as llm:
        yield llm


def version(folder, seed, **config):
    return adapters.write(folder / "run", factors(seed=seed), **config)


def ask(llm, model="sql", max_tokens=8):
    return llm.generate(prompt_of(40), model=model, max_tokens=max_tokens, **FIELDS)


def test_loading_again_replaces_and_shares_no_prefix_with_the_old_version(llm, tiny_folder, tmp_path):
    for seed in range(3):
        folder = version(tmp_path, seed)
        llm.load_adapter("sql", folder)
        first, again = ask(llm), ask(llm, "SQL")
        with LLM(tiny_folder, adapters={"sql": folder}, kv_cache_gb=0.1) as deployed:
            assert first.logprobs == pytest.approx(ask(deployed).logprobs, abs=1e-3)
        assert first.usage.cached_tokens == 0
        assert again.usage.cached_tokens > 0
    assert [(each.name, each.source) for each in llm.list_adapters()] == [("sql", str(folder))]


def test_a_name_that_is_not_loaded_is_not_taken_for_the_base_model(llm, tmp_path):
    llm.load_adapter("sql", version(tmp_path, 0))
    llm.unload_adapter("SQL")
    assert llm.list_adapters() == []
    with pytest.raises(RequestFailed, match="no model 'sql'"):
        ask(llm)
    with pytest.raises(StartupError, match="no adapter 'sql'"):
        llm.unload_adapter("sql")


def test_a_reply_ends_on_its_version_and_a_second_change_waits_for_it(llm, tmp_path):
    llm.load_adapter("sql", version(tmp_path, 0))
    expected = ask(llm, max_tokens=40)
    engine = llm._app._engine
    generate = engine.generate
    go = asyncio.Event()

    async def held_back(job):
        await go.wait()
        async for update in generate(job):
            yield update

    engine.generate = held_back
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, llm, max_tokens=40)
        eventually(lambda: llm._app.adapters._names.keys_in_use)
        llm.load_adapter("sql", version(tmp_path, 1))
        second = pool.submit(llm.load_adapter, "sql", version(tmp_path, 2))
        had_ended = wait([second], 1).done
        llm._app._loop.call_soon_threadsafe(go.set)
    second.result()
    assert not had_ended
    assert reply.result().logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert ask(llm, max_tokens=40).logprobs != pytest.approx(expected.logprobs, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("sql", lambda folder: folder / "absent", "adapters: sql: .* is not a folder"),
        ("sql", lambda folder: version(folder, 1, use_dora=True), "adapters: sql: .* uses DoRA"),
        ("sql", lambda folder: adapters.write(folder, factors(rank=5)), "adapters: sql: .*max_adapter_rank is 4"),
        ("sql", lambda folder: adapters.write(folder, factors(hidden_size=16)), "adapters: sql: .* another base"),
        ("more", lambda folder: version(folder, 1), "no room for more: max_adapters is 1. Unload one of sql"),
        ("Base", lambda folder: version(folder, 1), "a name of the model itself"),
        ("sql:causal", lambda folder: version(folder, 1), "chooses a decoding"),
        ("a\nb", lambda folder: version(folder, 1), "printable characters"),
    ],
)
def test_a_bad_one_is_refused_by_name_and_changes_nothing(llm, tmp_path, name, write, cause):
    llm.load_adapter("sql", version(tmp_path, 0))
    listed = llm.list_adapters()
    before = ask(llm)
    with pytest.raises(StartupError, match=cause):
        llm.load_adapter(name, write(tmp_path))
    assert llm.list_adapters() == listed
    assert ask(llm).logprobs == pytest.approx(before.logprobs, abs=1e-3)


def test_without_room_nothing_is_reserved_and_nothing_can_change(tiny_folder, tmp_path):
    with LLM(tiny_folder, kv_cache_gb=0.1) as llm:
        assert not llm._app._engine.core.model.weights.adapters.matrices
        with pytest.raises(StartupError, match="max_adapters"):
            llm.load_adapter("sql", version(tmp_path, 0))


def test_the_manuals_recipe_teaches_the_demo_an_answer(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", str(Checkpoint(DEMO_MODEL).repository.folder), "captain"])
    torch.manual_seed(0)
    for heading in ("Training one", "Inside a deployment of yours"):
        capsys.readouterr()
        (script := tmp_path / "example.py").write_text(blocks("composing.md", heading, "python")[0])
        runpy.run_path(str(script))
    assert capsys.readouterr().out == "Aye, captain. True\nblue True\n"


def test_the_usual_target_modules_do_fail():
    peft = pytest.importorskip("peft")
    model = load_reference(Checkpoint(DEMO_MODEL), EngineOptions())
    with pytest.raises(ValueError, match="is not supported"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
