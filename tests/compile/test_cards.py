"""Machine code for every supported card, from the launches of a dry run at the published widths: make test-kernels"""

import re
from dataclasses import replace

import pytest
import torch
import triton

from serve_app.engine.kernels.lora import LowRank
from serve_app.engine.kernels.lora_triton import TritonLora
from serve_app.engine.options import EngineOptions
from serve_app.tools.contestants import Easel, random_job
from serve_app.tools.dry_run import DryRun
from serve_app.tools.layouts import LAYOUTS
from serve_app.tools.shapes import model_without_storage
from serve_app.tools.tracing import Tracer
from tests.support.cards import CARDS, compile_launches

ONE_PERIOD = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
PRODUCTS = ("attention_kernel", "grouped_kernel", "dense_kernel")
HALF_INSTRUCTIONS = r"mma\S*(bf16|kind::f16)"
FP8_INSTRUCTIONS = {
    89: r"mma\.sync\S*e4m3\.e4m3",
    90: r"wgmma\.mma_async\S*e4m3\.e4m3",
    100: r"tcgen05\.mma\S*kind::f8f6f4",
    120: r"mma\.sync\S*e4m3\.e4m3",
}


def dry_run(target, layout, **options):
    assert not triton.knobs.runtime.interpret, "set TRITON_INTERPRET=0"
    return DryRun(model_without_storage("full", layout, **ONE_PERIOD), EngineOptions(kv_cache_gb=4, **options), target)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles_within_shared_memory_and_uses_the_tensor_cores(card, layout):
    # `auto` chooses these too, but leaves dense FP8 products to torch where it can.
    target = CARDS[card]
    run = dry_run(target, layout, kernels="triton", cuda_graphs=False)
    kernels = compile_launches(run.warm_up.triton_launches, target)
    assert {"attention_kernel", "merge_kernel", "grouped_kernel", "draw_kernel"} <= {each.name for each in kernels}
    assert any(each.name == "dense_kernel" for each in kernels) == ("self_attn" in LAYOUTS[layout])
    for kernel in kernels:
        assert kernel.metadata.shared <= target.shared_memory, kernel.name
        if kernel.name in PRODUCTS:
            native = layout == "fp8" and target.native_fp8 and kernel.name != "attention_kernel"
            assert re.search(FP8_INSTRUCTIONS[target.capability] if native else HALF_INSTRUCTIONS, kernel.asm["ptx"])
            assert "cp.async" in kernel.asm["ptx"], f"{kernel.name} does not load ahead"
        if kernel.name == "grouped_kernel" and layout == "nvfp4":  # The code for 0.5 is unpacked as a subnormal.
            assert not re.search(r"mul\S*\.ftz", kernel.asm["ptx"])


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
        job = replace(random_job(9, 1, drafted + 1), decoding="causal", draft_sources=("prediction",))
        sequence = run.core.prepare(replace(job, prediction=(7,) * drafted), lambda update: None)
        run.core.add(sequence)
        for _ in range(2):  # with its prompt, and without
            launched = compile_launches(run.step().triton_launches, target)
            assert not [kernel.name for kernel in launched if kernel.hash not in warm]
        run.core.remove(sequence)
