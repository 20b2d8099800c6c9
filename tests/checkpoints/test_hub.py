"""Hub ids, through the real client library."""

import json
import socket
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.memory_budget import MemoryBudget
from serve_app.engine.loading import loader
from serve_app.engine.options import EngineOptions
from serve_app.errors import StartupError
from serve_app.machine.inspection import inspect_machine
from tests.support import adapters
from tests.support.checkpoints import edit_json
from tests.support.driving import logits_of
from tests.support.hub import serving_hub

REPO = "ann/tiny"
GENERATION_CONFIG = "generation_config.json"


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # between the library's retries

    def point_at(url):
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(hf_api.api, "endpoint", url)

    return point_at


@pytest.fixture
def hub(point_at, tiny_folder):
    with serving_hub() as hub:
        point_at(hub.url)
        hub.first = hub.publish(REPO, tiny_folder)
        yield hub


@pytest.fixture
def disconnect(point_at):
    with socket.socket() as held:  # Ours, and with nothing listening.
        held.bind(("127.0.0.1", 0))
        yield lambda: point_at(f"http://127.0.0.1:{held.getsockname()[1]}")


def start(model=REPO, **fields):
    checkpoint = Checkpoint(model, **fields).pinned()
    checkpoint.check()
    return checkpoint


def refusal(model=REPO, **fields):
    with pytest.raises(StartupError) as raised:
        start(model, **fields).tensor_files()
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("layout", ["fp8", "nvfp4", "nvfp4-compressed", "int4"])
def test_a_layout_loads_from_the_hub_as_from_a_folder_and_only_what_its_index_lists(hub, quantized_folders, layout):
    folder = quantized_folders(layout)[0]
    commit = hub.publish("ann/small", folder)
    hub.commits["ann/small", commit]["model-old.safetensors"] = b"stale"
    found, expected = (logits_of(loader.load(start(each), EngineOptions())) for each in ("ann/small", str(folder)))
    assert found.equal(expected)
    assert "model-old.safetensors" not in hub.downloads


@pytest.mark.parametrize("status", [429, 500, 503, 403])
@pytest.mark.parametrize(
    "name", ["config.json", GENERATION_CONFIG, "tokenizer.json", "model.safetensors.index.json", "adapter_config.json"]
)
def test_a_failure_is_never_taken_for_a_missing_file(hub, tiny_folder, name, status):
    hub.failures[name] = status, ""
    assert f"model: {REPO} cannot be fetched: the hub answered {status} for {name}" in refusal()
    hub.failures.clear()
    assert start().model_info() == Checkpoint(str(tiny_folder)).model_info()


@pytest.mark.parametrize(
    ("fields", "failures", "message"),
    [
        ({}, {"*": (403, "GatedRepo")}, "is gated. Accept its terms on its hub page, and set HF_TOKEN"),
        ({}, {"model.safetensors": (401, "GatedRepo")}, "is gated"),
        ({}, {"*": (403, "")}, "Check any proxy, and set HF_TOKEN"),
        ({"model": "ann/absent"}, {}, "the hub has no such repository. Check the name"),
        ({"revision": "v9"}, {}, "has no revision v9"),
    ],
)
def test_a_refusal_names_the_way_out(hub, fields, failures, message):
    hub.failures = failures
    assert message in refusal(**fields)


def test_gguf_and_an_adapter_on_the_hub_are_named(hub, tmp_path):
    hub.publish("ann/lora", adapters.write(tmp_path / "lora"))
    assert "is a LoRA adapter, not a model" in refusal("ann/lora")
    hub.commits["ann/gguf", hub.publish("ann/gguf", tmp_path / "lora")] = {"Q4_K_M.gguf": b"GGUF"}
    assert "Its weights are GGUF" in refusal("ann/gguf")


def test_a_replica_that_starts_later_gets_the_commit_that_was_resolved(hub, folder, monkeypatch, tmp_path):
    pinned = start()
    edit_json(folder / GENERATION_CONFIG, eos_token_id=[7])
    later = hub.publish(REPO, folder)
    hub.references[REPO, "v1"] = hub.first
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another node"))
    assert pinned.weights_folder().name == hub.first
    assert pinned.model_info().stop_tokens != (7, 9)
    assert start().revision == later
    assert start().model_info().stop_tokens == (7, 9)
    assert start(revision="v1") == start(revision=hub.first) == pinned


def test_an_adapter_is_pinned_too_and_may_name_a_revision(hub, tiny_folder, tmp_path):
    old, new = (adapters.write(tmp_path / str(seed), adapters.factors(seed=seed)) for seed in range(2))
    hub.publish("ann/lora", old, "v1")
    hub.publish("ann/lora", old)
    pinned = adapters.checkpoint_with(REPO, a="ann/lora").pinned()
    hub.publish("ann/lora", new)
    found = [loader.load(pinned, EngineOptions())]
    found += [adapters.load_with(REPO, a=each) for each in ("ann/lora@v1", "ann/lora")]
    for model, folder in zip(found, (old, old, new), strict=True):
        assert logits_of(model, adapter="a").equal(logits_of(adapters.load_with(tiny_folder, a=folder), adapter="a"))


def test_weights_that_cannot_fit_are_not_downloaded(hub, quantized_folders, monkeypatch):
    hub.publish("ann/small", quantized_folders("int4")[0])
    monkeypatch.setattr(loader, "budget_on", lambda *inputs: MemoryBudget(1000))
    for model in (REPO, "ann/small"):
        with pytest.raises(StartupError, match="does not fit"):
            loader.load(start(model), EngineOptions())
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


@pytest.mark.parametrize("outage", ["unreachable", "offline", "503"])
def test_what_has_been_served_starts_again_without_the_hub(hub, disconnect, monkeypatch, outage):
    expected = logits_of(loader.load(start(), EngineOptions()))
    hub.failures["*"] = 503, ""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    if outage == "unreachable":
        disconnect()
    assert logits_of(loader.load(start(), EngineOptions())).equal(expected)


def test_a_cache_that_hf_download_filled_serves_on_a_closed_network_unless_it_lacks_the_stop_tokens(hub, disconnect):
    paths = {name: hf_api.api.hf_hub_download(REPO, name) for name in hub.commits[REPO, hub.first]}
    disconnect()
    loader.load(start(), EngineOptions())
    Path(paths[GENERATION_CONFIG]).unlink()
    assert f"its {GENERATION_CONFIG} is not cached at revision {hub.first}, and the hub cannot be reached" in refusal()
    assert "the hub cannot be reached" in refusal("ann/other")


def test_a_mirrors_plain_404_means_that_a_file_is_absent(hub, tiny):
    hub.dropped_headers = {"X-Error-Code"}
    assert logits_of(loader.load(start(), EngineOptions())).equal(logits_of(tiny))
    assert "has no config.json on the hub. Check the name, and that any mirror has it" in refusal("ann/absent")


@pytest.mark.parametrize("header", ["X-Repo-Commit", "ETag"])
def test_a_mirror_that_drops_a_header_is_not_called_unreachable(hub, header):
    hub.dropped_headers = {header}
    assert "lacks a header that the hub sends (X-Repo-Commit, ETag" in refusal()


def test_a_fine_tune_of_the_decoder_alone_is_named_before_its_weights_are_fetched(hub):
    index = {"weight_map": {"model.layers.0.mlp.up_proj.weight": "model.safetensors"}}
    hub.commits[REPO, hub.first]["model.safetensors.index.json"] = json.dumps(index).encode()
    assert "holds only the decoder" in refusal()
    assert "model.safetensors" not in hub.downloads


def test_weights_that_a_replica_fetched_by_commit_are_found_without_the_hub(hub, disconnect):
    assert inspect_machine(Checkpoint(REPO).repository.as_cached(), with_gpus=False).download
    Checkpoint(REPO, revision=hub.first).model_info(), Checkpoint(REPO, revision=hub.first).tensor_files()
    disconnect()
    assert inspect_machine(Checkpoint(REPO).repository.as_cached(), with_gpus=False).download is None
