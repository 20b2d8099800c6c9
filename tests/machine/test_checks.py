"""What the quick checks say of each kind of machine."""

import re
import shlex
from dataclasses import replace

import pytest

from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.checkpoints.footprint import GIB, PUBLISHED
from serve_app.errors import StartupError
from serve_app.machine import device
from serve_app.machine.checks import first_failure, quick_checks, usable_budgets
from serve_app.machine.gpus import Driver
from serve_app.machine.inspection import PendingDownload
from serve_app.machine.requirements import Requirements
from serve_app.settings.configuration import configure
from serve_app.settings.schema import Settings
from tests.support.machines import machine
from tests.support.nvidia import A100, A4500, DISPLAY, H100, L4, RTX_4080, RTX_4090, RTX_5090, T4

OLD_DRIVER = Driver((12, 2), "535.183.01")
CUDA_12 = {"torch": "2.14.1+cu126", "torch_cuda": (12, 6)}
NO_COMPILER = {"missing_packages": ("gcc", "python3.11-dev")}


def named(**settings):
    return Requirements.of_named("gemma", PUBLISHED, Settings(**settings))


@pytest.mark.parametrize(
    ("found", "settings", "failing", "words"),
    [
        (machine(), {}, "driver", "there is no NVIDIA GPU.*`--device cpu`"),
        (machine(has_gpu_hardware=True), {}, "driver", "no driver for it. Install driver 580.*--gpus all"),
        (machine(driver=Driver((13, 0), error=100)), {}, "driver", "`unset CUDA_VISIBLE_DEVICES`"),
        (machine(driver=Driver((13, 0), error=802)), {}, "driver", "start nvidia-fabricmanager"),
        (machine(driver=Driver((13, 0), error=803)), {}, "driver", "`sudo reboot`"),
        (machine(driver=Driver((13, 0), error=304)), {}, "driver", "CUDA error 304"),
        (machine(H100, driver=OLD_DRIVER), {}, "driver", "535.183.01 supports CUDA 12.2.*580.*cu126 torch==2.14.1`"),
        (machine(RTX_5090, driver=Driver((12, 8))), {}, "driver", "580 or later.*ubuntu-drivers install`$"),
        (machine(H100, software={"torch": "2.14.1+cpu", "torch_cuda": None}), {}, "driver", "torch==2.14.1`"),
        (machine(T4), {}, "cards", r"Tesla T4 \(sm_75\) is too old"),
        (machine(T4, H100), {}, "cards", "too old.*`export CUDA_VISIBLE_DEVICES=1`"),
        (machine(RTX_5090, software=CUDA_12), {}, "cards", "is newer than torch's CUDA"),
        (machine(H100), {"gpus_per_replica": 2}, "cards", "needs 2 cards.*gpus_per_replica=1"),
        (machine(A100), {}, "memory", "Set quantization to fp8"),
        (machine(DISPLAY, H100), {}, "memory", "H100.*`export CUDA_VISIBLE_DEVICES=1`"),
        (machine(H100.using(40_960)), {}, "memory", "Other programs hold 40.0 GiB.*quantization=fp8"),
        (machine(H100), {"prefill_chunk": 250_000}, "memory", "does not fit"),
        (machine(H100, H100, H100), {"tensor_parallel_size": 4}, "cards", "needs 4 cards.*tensor_parallel_size=2"),
        (machine(H100, RTX_5090), {"tensor_parallel_size": 2}, "cards", "needs cards of one kind"),
        (machine(H100), {"fp4_activations": True}, "cards", "needs a Blackwell card, and NVIDIA H100"),
        (machine(host_bytes=32 * GIB), {"device": "cpu"}, "memory", "32.0 GiB of memory. Set quantization to fp8"),
        (machine(H100, download=PendingDownload(0, 50 * 10**9)), {}, "disk", "takes 51.6 GB.*50.0 GB free.*HF_HOME"),
        (machine(H100, software={"has_triton": False}), {}, "compiler", "pip install triton"),
        (
            machine(H100, software=NO_COMPILER | {"has_cuda_bindings": False}),
            {},
            "compiler",
            "`sudo apt-get install gcc python3.11-dev`, or set kernels to torch",
        ),
    ],
)
def test_a_fault_is_named_with_the_command_that_mends_it(found, settings, failing, words):
    failures = [check for check in quick_checks(found, named(**settings)) if not check.ok]
    assert failures[0].name == failing
    assert re.search(words, failures[0].detail)
    for check in failures:
        assert re.search("`.+`", check.detail)
        assert "\n" not in check.detail


@pytest.mark.parametrize(
    ("found", "settings"),
    [
        (machine(H100, DISPLAY), {}),
        (machine(H100, driver=OLD_DRIVER, software=CUDA_12), {}),
        (machine(H100, software={"torch_cuda": (13, 2)}), {}),
        (machine(H100, software=NO_COMPILER), {}),
        (machine(H100, software=NO_COMPILER | {"has_cuda_bindings": False, "has_triton": False}), {"kernels": "torch"}),
        (machine(H100, download=PendingDownload(2 * 10**9, 50 * 10**9)), {}),
        (machine(A100, A100), {"gpus_per_replica": 2}),
        (machine(software={"torch_cuda": None, "has_triton": False}), {"device": "cpu"}),
    ],
)
def test_a_machine_that_can_serve_passes(found, settings):
    assert first_failure(found, named(**settings)) is None


@pytest.mark.parametrize(
    ("gpu", "settings"),
    [(A100, {}), (RTX_5090, {}), (RTX_4090, {}), (A4500, {}), (L4, {"quantization": "nvfp4", "dtype": "float32"})],
)
def test_the_flags_that_a_shortage_names_do_mend_it(gpu, settings):
    words = shlex.split(re.search("`(--set .*?)`", first_failure(machine(gpu), named(**settings)))[1])
    mended = configure(settings, {}, dict(pair.split("=") for pair in words[1::2])).settings
    assert first_failure(machine(gpu, gpu), Requirements.of_named("gemma", PUBLISHED, mended)) is None


def test_memory_says_what_each_format_would_leave():
    (memory,) = (
        check for check in quick_checks(machine(RTX_5090), named(quantization="nvfp4")) if "fits" in check.detail
    )
    nvfp4, fp8 = re.fullmatch(
        r".*nvfp4, for about (.*) tokens; or .*fp8, for about (.*) tokens", memory.detail
    ).groups()
    assert nvfp4 == "262,000"
    assert int(fp8.replace(",", "")) < 32_000


def test_only_the_cards_before_the_first_unusable_one_get_replicas():
    assert len(usable_budgets(machine(H100, H100, DISPLAY, H100), named())) == 2
    assert len(usable_budgets(machine(A100, A100, A100), named(gpus_per_replica=2))) == 1


@pytest.mark.parametrize(
    ("found", "setting", "expected", "warns"),
    [
        (machine(), "auto", "cpu", False),
        (machine(H100), "auto", "cuda", False),
        (machine(H100), "cpu", "cpu", False),
        (machine(T4), "auto", "cpu", True),
        (machine(H100.using(80_000)), "auto", "cpu", True),
        (machine(H100, driver=OLD_DRIVER), "auto", "cpu", True),
    ],
)
def test_the_demo_runs_whatever_is_wrong_with_the_gpu(monkeypatch, caplog, found, setting, expected, warns):
    monkeypatch.setattr(device, "inspect_machine", lambda *arguments, **options: found)
    assert device.choose_device(Checkpoint(DEMO_MODEL), Settings(device=setting)) == expected
    assert ("easel-demo runs on the CPU, since" in caplog.text) == warns


def test_unless_cuda_was_asked_for(monkeypatch):
    monkeypatch.setattr(device, "inspect_machine", lambda *arguments, **options: machine(H100, driver=OLD_DRIVER))
    with pytest.raises(StartupError, match="Install driver 580"):
        device.choose_device(Checkpoint(DEMO_MODEL), Settings(device="cuda"))


def test_the_published_nvfp4_fits_two_cards_of_16_gb_with_the_promised_context():
    nvfp4 = replace(PUBLISHED, expert_format="nvfp4", stored_bytes=18_800_000_000)
    needs = Requirements.of_named("gemma", nvfp4, Settings(tensor_parallel_size=2, max_batch_size=128))
    two = machine(RTX_4080, RTX_4080)
    assert first_failure(two, needs) is None
    assert needs.budget_on(two.cards).context(needs.footprint, None, "auto") > 32_000
    assert first_failure(two, Requirements.of_named("gemma", nvfp4, Settings()))


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"tensor_parallel_size": 3}, "1, 2, 4 or 8"), ({"tensor_parallel_size": 2, "gpus_per_replica": 2}, "only one")],
)
def test_a_number_of_ranks_that_cannot_work_is_refused(settings, words):
    with pytest.raises(StartupError, match=words):
        configure(settings, {})
