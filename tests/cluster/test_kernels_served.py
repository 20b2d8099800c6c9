"""`serve run` with `kernels: triton`, in Triton's interpreter."""

import pytest

from serve_app.checkpoint import Checkpoint
from serve_app.engine.engine import Engine
from serve_app.engine.options import EngineOptions
from tests.support.cluster import serve_run
from tests.support.driving import prompt_of
from tests.support.serving import engine_backend, serving

REQUEST = {"prompt": prompt_of(30), "max_tokens": 11, "logprobs": 3, "num_inference_steps": 2, "seed": 1}


def test_it_answers_with_the_references_log_probabilities(tiny_folder, tmp_path):
    pytest.importorskip("triton")
    engine = Engine.of(Checkpoint(str(tiny_folder)), EngineOptions(kernels="torch"), 300, lambda load: None)
    with serving(tiny_folder, engine_backend(engine), tmp_path) as reference:
        (expected,) = reference.post("/v1/completions", REQUEST).json()["choices"]
    engine.close()

    with serve_run({"TRITON_INTERPRET": "1"}, model=str(tiny_folder), kernels="triton") as server:
        server.child.wait_until_healthy(server.url)
        backends = server.http.get("/server_info").json()["backends"]
        (found,) = server.post("/v1/completions", REQUEST).json()["choices"]
    assert [backends[name] for name in ("attention", "experts", "sampler")] == ["triton"] * 3
    assert found["logprobs"]["tokens"] == expected["logprobs"]["tokens"]
    assert found["logprobs"]["token_logprobs"] == pytest.approx(expected["logprobs"]["token_logprobs"], abs=1e-3)
    assert len(found["logprobs"]["tokens"]) > 8  # two blocks
