"""Compile the launches of a dry run for a card that is not here, exactly as Triton would specialise them there."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from serve_app.engine.kernels.target import Target

CARDS = {
    "A100": Target.card(80, 108),
    "RTX 3090": Target.card(86, 82),
    "RTX 4090": Target.card(89, 128),
    "H100": Target.card(90, 132),
    "B200": Target.card(100, 148),
    "RTX 5090": Target.card(120, 170),
    "DGX Spark": Target.card(121, 48),
}


@contextmanager
def driver_for(target):
    driver = SimpleNamespace(
        get_current_device=lambda: target.capability,  # Triton keeps its kernels by device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", target.capability, 32),
    )
    with patch.object(triton.runtime.driver, "_active", driver):
        yield


def compile_launches(launches, target):
    """Each distinct kernel among them."""
    with driver_for(target):
        built = [each.kernel.warmup(*each.arguments, grid=each.grid, **each.constants) for each in launches]
    return list({kernel.hash: kernel for kernel in built}.values())
