"""Stand-ins for NVIDIA's two libraries, modelled on real cards' answers. Ray and cuda-bindings load them too."""

import os
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

MIB = 2**20


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    listed_mib: int  # by nvidia-smi
    cuda_mib: int  # which leaves out what the driver keeps
    used_mib: int = 0
    is_integrated: bool = False

    def using(self, mib):
        return replace(self, used_mib=mib)


H100 = Gpu("NVIDIA H100 80GB HBM3", 90, 81_559, 81_008)
L40S = Gpu("NVIDIA L40S", 89, 46_068, 45_468)
A100 = Gpu("NVIDIA A100-SXM4-40GB", 80, 40_960, 40_442)
RTX_5090 = Gpu("NVIDIA GeForce RTX 5090", 120, 32_607, 32_120)
RTX_4090 = Gpu("NVIDIA GeForce RTX 4090", 89, 24_564, 24_092)
L4 = Gpu("NVIDIA L4", 89, 23_034, 22_574)
A4500 = Gpu("NVIDIA RTX A4500", 86, 20_470, 20_146)
RTX_4080 = Gpu("NVIDIA GeForce RTX 4080", 89, 16_376, 15_942)
T4 = Gpu("Tesla T4", 75, 15_360, 14_918)
DISPLAY = Gpu("NVIDIA RTX A400", 86, 4094, 3770, used_mib=600)
SPARK = Gpu("NVIDIA GB10", 121, 0, 122_570, is_integrated=True)
DRIVERS = {"535.183.01": 12020, "570.133.20": 12080, "580.95.05": 13000}  # and the CUDA that each supports


def install(folder, *gpus, driver="580.95.05", cuda_error=0, hangs=False):
    """Returns the variables with which a process finds them. `gpus` are in CUDA's order, and NVML's is the reverse."""
    rows = "".join(
        f'{{"{gpu.name}", {gpu.capability}, {gpu.listed_mib}, {gpu.cuda_mib}, {gpu.used_mib}, {gpu.is_integrated:d}}},'
        for gpu in gpus
    )
    macros = {"GPUS": rows, "DRIVER": f'"{driver}"', "CUDA": DRIVERS[driver], "ERROR": cuda_error, "HANGS": int(hangs)}
    folder.mkdir(exist_ok=True)
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", *(f"-D{key}={value}" for key, value in macros.items())]
        subprocess.run(["gcc", *flags, Path(__file__).with_suffix(".c"), "-o", folder / name], check=True)
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))}
