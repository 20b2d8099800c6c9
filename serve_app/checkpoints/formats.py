"""The formats that a weight can have, one row each. It needs no torch, so the quick checks can read it too.

In memory a weight is a `Matrix`, whose tensors multiply to its numbers:

| Format | `values`           | `scales`, for each row | `group_scales`         |
| plain  | floats             |                        |                        |
| fp8    | e4m3               | float32                |                        |
| nvfp4  | E2M1 codes         | float32                | e4m3, for each 16      |
| int4   | integers, each + 8 |                        | floats, for each group |

engine/kernels/codecs.py has the functions that make those tensors.
"""

from dataclasses import dataclass

NVFP4_GROUP = 16
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # A code's fourth bit is its sign.
INT4_OFFSET = 8  # A code is this much more than its integer.
NEEDS_CALIBRATION = "fp4_activations needs a checkpoint in NVFP4 with calibrated input scales, such as NVIDIA's"


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    name: str
    label: str  # in messages
    bits: int
    number_type: str = "float"  # or "int", as compressed-tensors says it
    bytes_per_weight: float | None = None  # with its share of the scales. None means the dtype's size.
    has_row_scales: bool = False
    group_sizes: tuple[int, ...] = ()  # how many weights may share a group scale, if it has those
    code_values: tuple[float, ...] = ()  # what each code of 4 bits stands for
    is_a_setting: bool = False  # whether `quantization` can make it while loading

    # How a checkpoint has it. The tensors' names follow their module's.
    told_by: tuple[str, ...] = ()  # Any of these shows the format, unless a narrower format claims the module.
    other_tensors: tuple[str, ...] = ()  # that it may have, beside `weight`
    # A label never decides how activations are rounded, so labels that differ only in that are the same to Easel.
    modelopt_labels: tuple[str, ...] = ()
    preset_labels: tuple[str, ...] = ()  # compressed-tensors'

    # How Triton multiplies it, unless FP8 tensor cores do.
    tiles: str  # its lists in tiles.toml
    kernel_label: str = ""  # in the backend's name

    @property
    def is_packed(self) -> bool:
        """Two codes to a byte, low nibble first, as the published checkpoints store them."""
        return self.bits == 4


_ROWS = (
    WeightFormat(name="plain", label="bf16", bits=16, preset_labels=("UNQUANTIZED",), tiles="plain"),
    WeightFormat(
        name="fp8",
        label="FP8",
        bits=8,
        bytes_per_weight=1.003,
        has_row_scales=True,
        is_a_setting=True,
        told_by=("weight_scale",),
        modelopt_labels=("FP8", "FP8_PER_CHANNEL_PER_TOKEN"),
        preset_labels=("FP8", "FP8_DYNAMIC"),
        tiles="decoded_fp8",
        kernel_label="FP8 decoded in the kernel",
    ),
    WeightFormat(
        name="nvfp4",
        label="NVFP4",
        bits=4,
        bytes_per_weight=0.566,
        has_row_scales=True,
        group_sizes=(NVFP4_GROUP,),
        code_values=(*E2M1_MAGNITUDES, *(-value for value in E2M1_MAGNITUDES)),
        is_a_setting=True,
        told_by=("weight_scale_2", "weight_global_scale"),
        other_tensors=("weight_packed", "weight_scale"),
        modelopt_labels=("NVFP4", "W4A16_NVFP4"),
        preset_labels=("NVFP4", "NVFP4A16"),
        tiles="packed",
        kernel_label="NVFP4 unpacked in the kernel",
    ),
    WeightFormat(
        name="int4",
        label="symmetric int4",
        bits=4,
        number_type="int",
        bytes_per_weight=0.5625,
        group_sizes=(16, 32, 64, 128),
        code_values=tuple(range(-INT4_OFFSET, INT4_OFFSET)),
        told_by=("weight_packed",),
        other_tensors=("weight_scale",),
        preset_labels=("W4A16", "W4A8", "W4A4", "W4AFP8"),
        tiles="packed",
        kernel_label="int4 unpacked in the kernel",
    ),
)

FORMATS = {row.name: row for row in _ROWS}  # from the widest
# Formats of the same width keep the table's order.
NARROWEST_FIRST = sorted((row for row in _ROWS if row.name != "plain"), key=lambda row: row.bits)
SETTING_FORMATS = tuple(row.name for row in _ROWS if row.is_a_setting)
QUANTIZATIONS = (None, *SETTING_FORMATS)  # from the lightest
