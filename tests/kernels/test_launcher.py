"""Without a C compiler: the real Triton and the real cuda-bindings, down to a stand-in for the driver."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from serve_app.engine.kernels import triton_setup
from tests.support import nvidia

pytestmark = pytest.mark.skipif(
    not (shutil.which("gcc") and find_spec("cuda")), reason="it needs gcc and cuda-bindings"
)
PROGRAM = """
import ctypes, json, threading
import torch, triton
from serve_app.engine.kernels.triton.linear import TritonProducts
from serve_app.engine.kernels.codecs import quantize_nvfp4
from serve_app.engine.kernels.triton.norms import TritonNorms
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.triton_setup import prepare_launcher

torch.cuda.current_device = lambda: 0
torch.cuda.get_device_capability = lambda device: (9, 0)
torch._C._cuda_getCurrentRawStream = lambda device: 77
launches, pointer, whole = [], ctypes.c_void_p, ctypes.c_int32
kinds = {"rms_norm_kernel": [pointer, pointer, ctypes.c_float, pointer, whole, pointer, pointer], "dense_kernel": []}

@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), pointer, ctypes.POINTER(pointer))
def on_launch(name, shape, stream, parameters):
    values = [kind.from_address(parameters[at]).value for at, kind in enumerate(kinds[name.decode()])]
    launches.append({"name": name.decode(), "shape": shape[:5], "stream": stream, "values": values})

cuda = ctypes.CDLL("libcuda.so.1")
cuda.cuInit(0)
pointer.in_dll(cuda, "on_launch").value = ctypes.cast(on_launch, pointer).value
prepare_launcher()
rows, weight = torch.ones(512, 2816, dtype=torch.bfloat16), torch.ones(2816)
normed = TritonNorms().rms_norm(rows[:5], weight, 0.25)
TritonNorms().rms_norm(rows[:0], weight, 0.25)
TritonProducts(Target.card(90, 132), {"nvfp4"}, False).multiply(rows, quantize_nvfp4(rows[:256]))
print(json.dumps({"launches": launches, "pointers": [each.data_ptr() for each in (rows, weight, normed)]}))
"""


def test_a_kernel_is_loaded_and_launched_with_its_arguments_where_no_compiler_exists(tmp_path):
    variables = nvidia.install(tmp_path / "driver", nvidia.H100)
    variables |= {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "0", "CC": str(tmp_path / "absent")}
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=os.environ | variables, cwd=root, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    (norm, product), (rows, weight, normed) = json.loads(done.stdout).values()
    assert norm["values"] == [rows, weight, 0.25, normed, 5, None, None]
    assert norm["shape"][:4] == [5, 1, 1, 256]
    assert norm["stream"] == 77
    assert product["shape"][:4] == [4, 2, 1, 256]
    assert product["shape"][4] > 48 * 1024  # which the driver refuses unless it was asked for


@pytest.mark.parametrize(
    ("missing", "builds", "replaced"), [((), True, False), ((), False, True), (("python3.11-dev",), True, True)]
)
def test_tritons_own_launcher_is_used_wherever_it_can_be_built(monkeypatch, missing, builds, replaced):
    class Config:
        own = None

        @property
        def active(self):
            if not builds:
                raise subprocess.CalledProcessError(1, "gcc")
            return self

        def get_current_target(self):
            return "sm_90"

        def set_active(self, driver):
            self.own = driver

    config = Config()
    monkeypatch.setattr(triton_setup.triton.runtime, "driver", config)
    monkeypatch.setattr(triton_setup, "missing_build_packages", lambda: missing)
    triton_setup.prepare_launcher()
    assert (config.own is not None) == replaced
