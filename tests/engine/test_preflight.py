import pytest
import torch
from safetensors.torch import load_file, save_file

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.options import EngineOptions
from serve_app.engine.preflight import preflight
from serve_app.engine.startup import build_core, warm_up
from serve_app.errors import StartupError

NORM = "model.decoder.norm.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({NORM: torch.ones(3)}, "has the shape"),
        ({NORM: None}, "no tensor"),
        ({"model.x": torch.ones(1)}, "not describe"),
    ],
)
def test_it_finds_a_wrong_tensor(folder, change, cause):
    tensors = load_file(folder / "model.safetensors") | change
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
    with pytest.raises(StartupError, match=cause):
        preflight(Checkpoint(str(folder)), EngineOptions())


def passes(attempt):
    try:
        attempt()
    except StartupError as error:
        assert "kv_cache_gb" in str(error)
        return False
    return True


def test_it_refuses_the_caches_that_a_replica_would(tiny_folder, tiny):
    page_gb = build_core(tiny, EngineOptions(kv_cache_gb=0.01)).runner.cache.layout.page_bytes / 2**30
    sizes = [EngineOptions(kv_cache_gb=(pages + 0.5) * page_gb) for pages in range(1, 12)]
    ahead = [passes(lambda each=each: preflight(Checkpoint(str(tiny_folder)), each)) for each in sizes]
    assert ahead == [passes(lambda each=each: warm_up(build_core(tiny, each), each)) for each in sizes]
    assert set(ahead) == {False, True}


@pytest.mark.parametrize("layout", ["fp8", "nvfp4", "int4"])
def test_a_quantised_checkpoint_passes_for_a_gpu_that_is_not_there(quantized_folders, layout):
    checkpoint = Checkpoint(str(quantized_folders(layout)[0]))
    assert [passes(lambda gb=gb: preflight(checkpoint, EngineOptions("cuda", kv_cache_gb=gb))) for gb in (1, 1e-6)] == [
        True,
        False,
    ]


def test_without_the_weights_it_still_checks_the_cache(tiny_folder, monkeypatch):
    monkeypatch.setattr(Checkpoint, "has_weights_here", False)
    monkeypatch.setattr(Checkpoint, "tensor_files", None)
    assert not passes(lambda: preflight(Checkpoint(str(tiny_folder)), EngineOptions(kv_cache_gb=1e-6)))
