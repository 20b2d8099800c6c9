"""Small checkpoints in the published layouts, each with a twin that holds the same weights decoded."""

import json
import re

import torch
from safetensors.torch import save_file

from serve_app.tools.layouts import stored_tensors
from tests.support import checkpoints

WIDTHS = {"hidden_size": 64, "intermediate_size": 48, "moe_intermediate_size": 32}  # which the groups divide
FP8_CHANNELS = {"num_bits": 8, "type": "float", "strategy": "channel"}
INT4_GROUPS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
NVFP4_GROUPS = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


def compressed(weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


CONFIGS = {
    "fp8": compressed(FP8_CHANNELS),
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "nvfp4-compressed": compressed(NVFP4_GROUPS),
    "int4": compressed(INT4_GROUPS),
}


def encode(format, rows, columns):
    """Random codes, so that every one occurs, by tensor; and the matrix that they stand for."""
    codes = torch.randint(16, (rows, columns))
    size = columns**-0.5
    if format == "fp8":
        values = (50 * torch.randn(rows, columns)).to(torch.float8_e4m3fn)
        scales = torch.empty(rows, 1).uniform_(size / 90, size / 30).bfloat16()
        return {"weight": values, "weight_scale": scales}, values.float() * scales
    if format == "int4":
        scales = torch.empty(rows, columns // 32).uniform_(size / 9, size / 3).half()
        words = sum(codes[:, place::8] << 4 * place for place in range(8)).to(torch.int32)
        stored = {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor([rows, columns])}
        return stored, (codes - 8.0) * scales.repeat_interleave(32, 1)
    exponent = codes >> 1 & 3
    mantissa = codes & 1
    values = torch.where(exponent == 0, mantissa / 2, 2.0 ** (exponent - 1) * (1 + mantissa / 2)) * (-1) ** (codes >> 3)
    scales = torch.empty(rows, columns // 16).uniform_(100, 300).to(torch.float8_e4m3fn)
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
    outer = torch.empty(()).uniform_(size / 900, size / 400)
    if format == "nvfp4":
        stored = {"weight": packed, "weight_scale_2": outer, "input_scale": torch.rand(())}
    else:
        stored = {"weight_packed": packed, "weight_global_scale": 1 / outer[None], "input_global_scale": torch.rand(1)}
    return stored | {"weight_scale": scales}, values * scales.float().repeat_interleave(16, 1) * outer


def save_shards(tensors, folder, count=2):
    weight_map = {name: f"model-{index % count}.safetensors" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        own = {name: tensor.clone() for name, tensor in tensors.items() if weight_map[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    metadata = {"total_size": sum(each.nbytes for each in tensors.values())}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}))
    (folder / "model.safetensors").unlink(missing_ok=True)


@torch.no_grad()
def write(layout, root):
    """The checkpoint's folder and its twin's."""
    model = checkpoints.random_model(**WIDTHS)
    names = stored_tensors(model, layout.removesuffix("-compressed"))
    plain = model.state_dict()
    modules = [name.removesuffix(".weight_scale") for name in names if name.endswith(".weight_scale")]
    stored = {name: plain[name] for name in names if name.rpartition(".")[0] not in modules}
    for module in modules:
        matrix = _matrix_of(plain, module)
        tensors, decoded = encode(layout, *matrix.shape)
        matrix.copy_(decoded)
        stored |= {f"{module}.{name}": tensor for name, tensor in tensors.items()}
    folder, twin = (checkpoints.save(model, root / name) for name in (layout, "twin"))
    save_shards(stored, folder)
    checkpoints.edit_json(folder / "config.json", quantization_config=CONFIGS[layout])
    return folder, twin


def _matrix_of(plain, module):
    if not (match := re.fullmatch(r"(.*experts)\.(\d+)\.(\w+)_proj", module)):
        return plain[f"{module}.weight"]
    if match[3] == "down":
        return plain[f"{match[1]}.down_proj"][int(match[2])]
    return plain[f"{match[1]}.gate_up_proj"][int(match[2])].chunk(2)[match[3] == "up"]
