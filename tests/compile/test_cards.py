"""Machine code for every supported card, from the launches of a dry run at the published widths: make test-kernels"""

import ctypes
import re
from dataclasses import replace
from functools import cache
from importlib.metadata import requires
from types import SimpleNamespace

import pytest
import torch
import triton
from packaging.requirements import Requirement

from serve_app.engine.kernels import launcher, self_check
from serve_app.engine.kernels.lora import LowRank
from serve_app.engine.kernels.self_check import SelfCheck
from serve_app.engine.kernels.triton.lora import TritonLora
from serve_app.engine.model.workload import workload_of
from serve_app.engine.options import EngineOptions
from serve_app.tools.contestants import Easel, random_job
from serve_app.tools.dry_run import DryRun
from serve_app.tools.layouts import LAYOUTS
from serve_app.tools.shapes import ONE_PERIOD, model_for_rank
from serve_app.tools.tracing import Tracer
from tests.support.cards import CARDS, compile_launches
from tests.support.machine_code import MachineCode

ATTENTION = ("attention_kernel", "wide_attention_kernel")
PRODUCTS = ("grouped_kernel", "dense_kernel")
MOST_SPILLED_BYTES = 64
HALF_INSTRUCTIONS = r"mma\S*(bf16|kind::f16)"
FP4_INSTRUCTION = r"mma\S*kind::mxf4nvf4\.block_scale"
FP8_INSTRUCTIONS = {
    89: r"mma\.sync\S*e4m3\.e4m3",
    90: r"wgmma\.mma_async\S*e4m3\.e4m3",
    100: r"tcgen05\.mma\S*kind::f8f6f4",
    120: r"mma\.sync\S*e4m3\.e4m3",
    121: r"mma\.sync\S*e4m3\.e4m3",
}


def dry_run(target, layout, **options):
    assert not triton.knobs.runtime.interpret, "set TRITON_INTERPRET=0"
    options = EngineOptions(kv_cache_gb=4, **options)
    return DryRun(model_for_rank("full", layout, options, **ONE_PERIOD), options, target)


@cache
def start_up_launches(card, layout):
    # `auto` chooses these too, but leaves dense FP8 products to torch where it can. One layout is enough for the
    # sparse sampler, since no other kernel depends on it.
    options = {"kernels": "triton", "cuda_graphs": False, "sparse_conditioning": layout == "int4"}
    return dry_run(CARDS[card], layout, **options).warm_up.triton_launches


@cache
def machine_code(kernel):
    return MachineCode(kernel)


def loops_that_wait(kernel):
    return [loop for loop in machine_code(kernel).loops if not loop.loads_ahead]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_fits_its_card_and_wastes_nothing(card, layout):
    target = CARDS[card]
    kernels = compile_launches(start_up_launches(card, layout), target)
    names = {kernel.name for kernel in kernels}
    assert names >= {*ATTENTION, "merge_kernel", "grouped_kernel", "draw_kernel", "race_kernel"}
    assert ("dense_kernel" in names) == ("self_attn" in LAYOUTS[layout])
    assert_wastes_nothing(kernels, target)
    for kernel in (each for each in kernels if each.name in ATTENTION + PRODUCTS):
        assert machine_code(kernel).loops, f"no loop of {kernel.name} was found"
        native = layout == "fp8" and target.native_fp8 and kernel.name in PRODUCTS
        assert re.search(FP8_INSTRUCTIONS[target.capability] if native else HALF_INSTRUCTIONS, kernel.asm["ptx"])
        if kernel.name == "grouped_kernel" and layout == "nvfp4":  # The code for 0.5 is unpacked as a subnormal.
            assert not re.search(r"mul\S*\.ftz", kernel.asm["ptx"])


def assert_wastes_nothing(kernels, target):
    assert [each.name for each in kernels if each.metadata.shared > target.shared_memory] == []
    assert [each.name for each in kernels if machine_code(each).serialises_wgmma] == []
    spills = [(each.name, machine_code(each).spilled_bytes) for each in kernels]
    assert [(name, size) for name, size in spills if size > MOST_SPILLED_BYTES] == []
    assert [each.name for each in kernels if loops_that_wait(each)] == []


@pytest.mark.parametrize("card", ["B200", "RTX 5090", "DGX Spark"])
def test_fp4_activations_reach_the_fp4_tensor_cores(card):
    run = dry_run(CARDS[card], "nvfp4", kernels="triton", cuda_graphs=False, fp4_activations=True)
    own = [each for each in run.warm_up.triton_launches if each.kernel.__name__ in ("grouped_kernel", "round_kernel")]
    kernels = compile_launches(own, CARDS[card])
    assert {kernel.name for kernel in kernels} == {"grouped_kernel", "round_kernel"}
    assert_wastes_nothing(kernels, CARDS[card])
    for kernel in (each for each in kernels if each.name == "round_kernel"):
        assert set(re.findall(r"div\.(\w+)\S*\.f32", kernel.asm["ptx"])) == {"rn"}  # The reference's is exact too.
    for kernel in (each for each in kernels if each.name == "grouped_kernel"):
        assert re.search(FP4_INSTRUCTION, kernel.asm["ptx"])
        assert not re.search(HALF_INSTRUCTIONS, kernel.asm["ptx"])


@pytest.mark.parametrize(("card", "layout", "ranks"), [("H100", "bf16", 8), ("RTX 4090", "nvfp4", 2)])
def test_a_ranks_kernels_fit_its_card_and_waste_nothing(card, layout, ranks):
    run = dry_run(CARDS[card], layout, kernels="triton", cuda_graphs=False, tensor_parallel_size=ranks)
    kernels = compile_launches(run.warm_up.triton_launches, CARDS[card])
    assert "sum_parts_kernel" in {kernel.name for kernel in kernels}
    assert_wastes_nothing(kernels, CARDS[card])


def test_triton_is_the_one_that_this_torch_brings():
    (required,) = (each for each in map(Requirement, requires("torch")) if each.name == "triton")
    assert triton.__version__ in required.specifier


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_launcher_without_a_compiler_passes_each_kernel_the_parameters_that_it_declares(layout, monkeypatch):
    passed = []
    convert = launcher._as_c_value
    monkeypatch.setattr(launcher, "_as_c_value", lambda *inputs: passed.append(convert(*inputs)) or passed[-1])
    monkeypatch.setattr(launcher.cuda, "cuLaunchKernel", lambda *inputs: (launcher.cuda.CUresult.CUDA_SUCCESS,))
    for card in ("A100", "H100"):  # Only FP8 tensor cores change a kernel's parameters.
        for kernel in compile_launches(start_up_launches(card, layout), CARDS[card]):
            passed.clear()
            arguments = [torch.empty(1) if kind.startswith("*") else 1 for kind in kernel.src.signature.values()]
            launcher.Launcher(kernel.src, kernel.metadata)(1, 1, 1, *[None] * 6, *arguments)
            declared = re.findall(r"\.param \.[a-z](\d+) [^,\n]*_param_\d+", kernel.asm["ptx"])
            assert [8 * ctypes.sizeof(each) for each in passed] + [64, 64] == list(map(int, declared))


def self_check_launches(run, max_batch_size, monkeypatch):
    """Without values nothing can be compared, so each backend also stands in for its reference."""
    backends = run.core.runner.backends
    for name in ("require_agreement", "_require_draws", "wrong_draws", "sparse_expectation"):
        monkeypatch.setattr(self_check, name, lambda *inputs: None)
    monkeypatch.setattr(self_check, "fp8_experts", lambda *inputs: (None, torch.zeros(1)))
    for name in ("Experts", "Fp4Experts"):
        monkeypatch.setattr(self_check, name, lambda: SimpleNamespace(route=lambda *_: (0, 0), apply=lambda *_: None))
    idle = SimpleNamespace(rotate_and_cache=lambda *_: None, attend=lambda *_: torch.empty(0))
    monkeypatch.setattr(self_check, "Attention", lambda: idle)
    for name, operation in {"Sampler": "sampler", "CausalSampler": "causal_sampler"}.items():
        monkeypatch.setattr(self_check, name, lambda operation=operation: getattr(backends, operation))
    check = SelfCheck(workload_of(run.core.model.weights, 256, max_batch_size)).beside(backends)
    with Tracer().tracing() as trace, torch.inference_mode():
        for operation, name in backends.names.items():
            if name.startswith("triton"):
                getattr(check, operation)(getattr(backends, operation))
    return trace.triton_launches


@pytest.mark.parametrize(
    ("card", "layout", "options"),
    [
        ("H100", "fp8", {}),
        ("H100", "bf16", {"max_batch_size": 40}),
        ("RTX 4090", "nvfp4", {}),
        ("RTX 4090", "int4", {"sparse_conditioning": True}),
        ("A100", "fp8", {}),
        ("RTX 5090", "nvfp4", {"fp4_activations": True}),
    ],
)
def test_the_kernels_that_are_self_checked_are_exactly_those_that_serve(card, layout, options, monkeypatch):
    run = dry_run(CARDS[card], layout, kernels="triton", **options)
    served = [launch for trace in (run.warm_up, *run.tracer.graphs) for launch in trace.triton_launches]
    checked = self_check_launches(run, options.get("max_batch_size", 8), monkeypatch)
    checked, served = (
        {(each.name, each.hash) for each in compile_launches(launches, CARDS[card])} for launches in (checked, served)
    )
    assert checked == served


def at_a_full_canvas(card, name):
    """The last launch of a warm-up is of a canvas."""
    return [launch for launch in start_up_launches(card, "fp8") if launch.kernel.__name__ == name][-1]


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"{card}-fp8")
def test_attention_issues_no_more_tensor_instructions_than_its_arithmetic_needs(card, name):
    launch = at_a_full_canvas(card, name)
    (kernel,) = compile_launches([launch], CARDS[card])
    tiles = launch.constants
    sides = ("TILE_KEYS", "HEAD_DIM") if name == "attention_kernel" else ("TILE_COLUMNS", "TILE_DEPTH")
    two_products = 2 * tiles["TILE_QUERIES"] * tiles[sides[0]] * tiles[sides[1]]
    assert tiles["TILE_QUERIES"] >= 32
    assert machine_code(kernel).multiply_adds == two_products


def test_the_checks_find_what_they_look_for():
    def compiled(**changes):
        launch = at_a_full_canvas("H100", "attention_kernel")
        (kernel,) = compile_launches([replace(launch, constants=launch.constants | changes)], CARDS["H100"])
        return kernel

    assert loops_that_wait(compiled(num_stages=3))
    assert machine_code(compiled(num_warps=4)).spilled_bytes > MOST_SPILLED_BYTES
    assert machine_code(compiled(TILE_QUERIES=64)).multiply_adds > 2 * 64 * 32 * 256


@pytest.mark.parametrize("card", CARDS)
def test_the_adapters_kernel_compiles_once_for_any_rows_and_ranks(card):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    with Tracer().tracing() as trace:
        for rows, ranks in ((1, 8), (256, 64), (2305, 300)):
            update = LowRank(empty(ranks, 2816), empty(ranks, 8192), empty(5, 2, dtype=torch.int32))
            TritonLora().add(empty(rows, 8192), empty(rows, 2816), update, empty(rows, dtype=torch.int32))
    (kernel,) = compile_launches(trace.triton_launches, CARDS[card])
    assert kernel.metadata.shared <= CARDS[card].shared_memory
    assert re.search(HALF_INSTRUCTIONS, kernel.asm["ptx"])
    assert machine_code(kernel).spilled_bytes <= MOST_SPILLED_BYTES
    assert not machine_code(kernel).serialises_wgmma
    assert not loops_that_wait(kernel)


@pytest.mark.parametrize("graphs", [True, False])
def test_no_request_meets_a_kernel_that_start_up_has_not_compiled(graphs):
    target = CARDS["H100"]
    run = dry_run(target, "fp8", kernels="triton", cuda_graphs=graphs, max_batch_size=3)
    warm = {kernel.hash for kernel in compile_launches(run.warm_up.triton_launches, target)}
    for length, width in ((1, 1), (7, 5), (33, 17), (100, 256), (1, 256), (600, 48), (5000, 256)):
        for batch in (1, 3):
            for job in (random_job(length, steps=1, max_tokens=width + 1) for _ in range(batch)):
                Easel(run.core).add(replace(job, sampling=replace(job.sampling, canvas_length=width)))
            while run.core.busy:
                launched = compile_launches(run.step().triton_launches, target)
                assert launched
                assert not [kernel.name for kernel in launched if kernel.hash not in warm]
    for drafted in (0, 2, 9, 40, 255):
        job = random_job(9, 1, drafted + 1).with_sampling(decoding="causal", draft_sources=("prediction",))
        sequence = run.core.prepare(replace(job, prediction=(7,) * drafted), lambda update: None)
        run.core.add(sequence)
        for _ in range(2):  # with its prompt, and without
            launched = compile_launches(run.step().triton_launches, target)
            assert not [kernel.name for kernel in launched if kernel.hash not in warm]
        run.core.remove(sequence)
