"""`serve run` with `kernels: triton`, 4-bit weights and an adapter, in Triton's interpreter."""

import pytest

from serve_app.engine.engine import Engine
from serve_app.engine.options import EngineOptions
from tests.support import adapters, layouts
from tests.support.cluster import serve_run
from tests.support.driving import prompt_of
from tests.support.serving import engine_backend, serving

REQUEST = {"prompt": prompt_of(30), "max_tokens": 11, "logprobs": 3, "num_inference_steps": 2, "seed": 1}


def scores(server, model):
    return server.post("/v1/completions", REQUEST | {"model": model}).json()["choices"][0]["logprobs"]


def test_it_answers_with_the_references_log_probabilities(quantized_folders, tmp_path):
    pytest.importorskip("triton")
    folder, twin = quantized_folders("int4")
    tuned = {"sql": str(adapters.write(tmp_path / "sql", adapters.factors(**layouts.WIDTHS)))}
    engine = Engine.of(adapters.checkpoint_with(twin, **tuned), EngineOptions(kernels="torch"), 300, lambda load: None)
    with serving(twin, engine_backend(engine), tmp_path, adapters=tuned) as reference:
        expected, base = (scores(reference, model) for model in ("sql", "gemma"))
    engine.close()

    with serve_run({"TRITON_INTERPRET": "1"}, model=str(folder), adapters=tuned, kernels="triton") as server:
        server.child.wait_until_healthy(server.url)
        info = server.http.get("/server_info").json()
        found = scores(server, "sql")
    assert all(name.startswith("triton") for operation, name in info["backends"].items() if operation != "graphs")
    assert info["weights"]["experts"] == "int4"
    assert found["tokens"] == expected["tokens"] != base["tokens"]
    assert found["token_logprobs"] == pytest.approx(expected["token_logprobs"], abs=1e-3)
    assert len(found["tokens"]) > 8  # two blocks
