"""`easel doctor` and `LLM`, in processes that load stand-ins for NVIDIA's libraries."""

import json
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from serve_app.doctor.gpu_trial import TRIAL_CHECKS, run_trial
from serve_app.machine.software import find_software
from serve_app.tools.local_server import free_port, isolated_environment
from tests.support import nvidia
from tests.support.cluster import ROOT, closed_port
from tests.support.hub import serving_hub
from tests.support.machines import write_published
from tests.support.nvidia import DISPLAY, H100, RTX_4090, SPARK
from tests.support.serving import eventually

NAMES = ["model", "driver", "cards", "memory", "disk", "compiler", "port", *TRIAL_CHECKS]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="the stand-ins are built with gcc")
needs_cuda_13 = pytest.mark.skipif(find_software().torch_cuda != (13, 0), reason="torch is not the pinned build")


def python(code, *arguments, variables):
    with isolated_environment() as environment:
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        command = [sys.executable, "-c", code, *map(str, arguments)]
        return subprocess.run(command, env=environment | variables, cwd=ROOT, capture_output=True, text=True)


def doctor(*arguments, variables=NO_GPU):
    """Without Ray or torch, which it must not need."""
    code = "import sys; sys.modules |= {'ray': None, 'torch._C': None}; from deployments.cli.main import app; app()"
    return python(code, "doctor", f"--port={free_port()}", *arguments, variables=variables)


def checks_of(*arguments, variables=NO_GPU):
    done = doctor("--json", *arguments, variables=variables)
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == (0 if all(check["ok"] for check in checks.values()) else 1)
    return checks


def failures(checks):
    return [name for name, check in checks.items() if not check["ok"]]


def cards_of(variables):
    code = "from serve_app.machine.gpus import *; import json; print(json.dumps([vars(c) for c in find_gpus()[1]]))"
    return json.loads(python(code, variables=variables).stdout)


def test_the_demo_needs_nothing_and_googles_model_needs_a_gpu():
    demo = checks_of("easel-demo")
    assert list(demo) == NAMES
    assert failures(demo) == []
    default = checks_of()
    assert "google/diffusiongemma" in default["model"]["detail"]
    assert set(failures(default)) - {"disk"} == {"driver", "cards", "memory", *TRIAL_CHECKS}


def test_people_get_a_line_for_each_check():
    done = doctor("easel-demo", "--device=cuda")
    assert done.returncode == 1
    assert [line.split()[1] for line in done.stdout.splitlines()] == NAMES
    assert done.stdout.splitlines()[1].startswith("FAIL  driver")


def test_a_port_that_is_taken_fails():
    with socket.create_server(("127.0.0.1", 0)) as held:
        checks = checks_of("easel-demo", f"--port={held.getsockname()[1]}")
    assert failures(checks) == ["port"]


def test_json_has_versions_and_neither_secrets_nor_paths(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "ann's own" / "acme-ft")
    secrets = NO_GPU | {"HF_TOKEN": "hf_sesame", "EASEL_API_KEYS": "sesame"}
    whole = doctor(folder, "--json", variables=secrets)
    (folder / "tokenizer.json").unlink()
    broken = doctor(folder, "--json", variables=secrets)
    assert whole.returncode == 0
    assert broken.returncode == 1
    assert "has no tokenizer.json" in broken.stdout
    assert json.loads(whole.stdout)["versions"]["torch"]
    for secret in ("sesame", "ann's", "acme", str(tmp_path.parent), str(ROOT)):
        assert secret not in whole.stdout + broken.stdout


def test_a_wrong_setting_is_a_check_too():
    checks = checks_of("--set", "sk-sesame")
    assert failures(checks) == ["settings"]
    assert "sesame" not in checks["settings"]["detail"]


@pytest.mark.parametrize("setting", ["adapters=sql=/absent", "config_dir=/absent", "api_keys_file=/absent"])
def test_what_start_up_would_refuse_beside_googles_model_fails(setting):
    assert "model" in failures(checks_of("--device=cpu", "--set", setting))


def test_a_hub_id_is_judged_without_its_weights_and_googles_without_the_hub(tiny_folder, tmp_path):
    with serving_hub() as hub:
        hub.publish("ann/large", write_published(tmp_path, tiny_folder))
        online = NO_GPU | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        assert checks_of("google/diffusiongemma-26B-A4B-it", variables=online)["model"]["ok"]
        assert hub.downloads == []
        assert "the download takes 5" in checks_of("ann/large", variables=online)["disk"]["detail"]
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    with closed_port() as port:
        unreachable = checks_of("ann/large", variables=online | {"HF_ENDPOINT": f"http://127.0.0.1:{port}"})
    assert "the hub cannot be reached" in unreachable["model"]["detail"]
    assert list(unreachable) == NAMES


def test_the_cards_are_those_that_cuda_shows_with_the_memory_that_is_free(tmp_path):
    variables = nvidia.install(tmp_path, H100.using(1000), DISPLAY)
    both = cards_of(variables)
    second = cards_of(variables | {"CUDA_VISIBLE_DEVICES": "1"})
    assert [(card["name"], card["capability"]) for card in both] == [(H100.name, 90), (DISPLAY.name, 86)]
    assert both[0]["empty_bytes"] == 81_008 * nvidia.MIB
    assert both[0]["free_bytes"] == 80_008 * nvidia.MIB
    assert second == both[1:]


def test_a_dgx_spark_has_a_card_that_leaves_the_host_a_fifth_of_its_memory(tmp_path):
    (card,) = cards_of(nvidia.install(tmp_path, SPARK))
    host = psutil.virtual_memory()
    assert card["capability"] == 121
    assert card["free_bytes"] == pytest.approx(max(host.available - host.total / 5, 0), abs=host.total / 10)


@needs_cuda_13
def test_an_old_driver_is_named_and_the_card_is_judged_all_the_same(tmp_path):
    checks = checks_of(variables=nvidia.install(tmp_path, RTX_4090, driver="535.183.01"))
    assert set(failures(checks)) - {"disk"} == {"driver", *TRIAL_CHECKS}
    assert "535.183.01 supports CUDA 12.2" in checks["driver"]["detail"]
    assert "fits with quantization: nvfp4, for about" in checks["memory"]["detail"]


@needs_cuda_13
def test_a_driver_that_passes_the_quick_checks_but_not_torch_is_found_by_the_trial(tmp_path):
    checks = checks_of(variables=nvidia.install(tmp_path, H100))
    assert set(failures(checks)) - {"disk"} == set(TRIAL_CHECKS)
    assert "starting CUDA" in checks["kernels"]["detail"]


def test_a_driver_that_hangs_is_named(tmp_path):
    code = "from serve_app.machine import inspection as i; i._TIME_LIMIT_S = 0.2; i.inspect_machine(None)"
    done = python(code, variables=nvidia.install(tmp_path, H100, hangs=True))
    assert "asking NVIDIA's driver for its cards did not end within 0.2 s" in done.stderr


@needs_cuda_13
def test_llm_stops_before_it_downloads(tiny_folder, tmp_path):
    variables = nvidia.install(tmp_path / "driver", H100, driver="570.133.20")
    with serving_hub() as hub:
        hub.publish("ann/large", write_published(tmp_path / "large", tiny_folder))
        variables |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        done = python("from serve_app import LLM; LLM('ann/large')", variables=variables)
    assert "StartupError: NVIDIA's driver 570.133.20 supports CUDA 12.8" in done.stderr
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def trial_that(*statements, time_limit_s=60):
    passed = json.dumps({"name": "kernels", "ok": True, "detail": "fine"})
    start = ["import os, time", f"print({passed!r})", "print('a library speaks')"]
    code = "; ".join([*start, """print('{"stage": "recording CUDA graphs"}', flush=True)""", *statements])
    return run_trial([sys.executable, "-c", code], time_limit_s)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("os.kill(os.getpid(), 11)", "died during recording CUDA graphs (Segmentation fault)"),
        ("raise OSError('no room')", "died during recording CUDA graphs (OSError: no room)"),
        ("""print('{"error": "draw_kernel faulted"}')""", "recording CUDA graphs failed: draw_kernel faulted"),
    ],
)
def test_a_fault_in_the_trial_is_a_finding(statement, words):
    kernels, graphs, step = trial_that(statement)
    assert kernels.ok is True
    assert graphs.ok is False
    assert step.ok is False
    assert words in graphs.detail


def test_a_hang_in_the_trial_is_a_finding_and_its_process_is_ended(tmp_path):
    _, graphs, _ = trial_that(
        f"open({str(tmp_path / 'id')!r}, 'w').write(str(os.getpid()))", "time.sleep(99)", time_limit_s=2
    )
    assert "recording CUDA graphs had not ended after 2 s" in graphs.detail
    process_id = int((tmp_path / "id").read_text())
    eventually(lambda: not psutil.pid_exists(process_id) or psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE)


def test_with_several_ranks_it_connects_them():
    checks = checks_of("easel-demo", "--set", "tensor_parallel_size=2")
    assert failures(checks) == []
    assert checks["ranks"]["detail"].startswith("2 ranks agree on their sums")
